"""Inputs at the edge of a precision, and functions that do not do what they claim."""

import math
import pickle
import types

import numba
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg as sla
import scipy.special
from helpers import assert_close, assert_orthonormal, draw, hidden, kernel_matrix
from sklearn.gaussian_process.kernels import RBF, Matern

import mfree
from mfree import compat, gallery
from mfree.sklearn import PCA, GaussianProcessRegressor

pytestmark = pytest.mark.filterwarnings("error")

MESH = gallery.laplacian((30, 25))


def with_corner(matrix, value):
    matrix = matrix.tolil()
    matrix[0, 0] = value
    return matrix.tocsr()


def in_single_precision_only(matrix):
    single = matrix.astype(np.float32)
    forward, backward = (lambda v, A=A: A @ v.astype(np.float32) for A in (single, single.T))
    return sla.LinearOperator(matrix.shape, forward, backward, dtype=np.float32)


# Values that rounding beside ‖A‖ drowns


@pytest.mark.parametrize("penalty", [1e11, 1e14, 1e20])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("which", ["SA", "SM", "LA", "LM"])
def test_eigsh_beside_a_penalty(which, sign, penalty):
    # The penalty fixes its node, and leaves the spectrum of the others.
    spectrum = sign * np.append(np.linalg.eigvalsh(MESH[1:, 1:].toarray()), penalty)
    keys = {"SA": spectrum, "SM": abs(spectrum), "LA": -spectrum, "LM": -abs(spectrum)}[which]
    w, V = compat.eigsh(A := sign * with_corner(MESH, penalty), 3, which=which)
    assert np.allclose(w, np.sort(spectrum[np.argsort(keys)[:3]]), rtol=1e-8, atol=0)
    assert np.abs((A @ V - V * w)[1:] / w).max() < 1e-6
    assert np.allclose(V.T @ V, np.eye(3))


@pytest.mark.parametrize("which", ["SA", "LM"])
def test_eigsh_beside_a_penalty_with_a_mass_and_negative_values(which):
    A, M = MESH - scipy.sparse.eye_array(750), scipy.sparse.diags_array(np.linspace(1, 2, 750))
    spectrum = scipy.linalg.eigvalsh(A.toarray()[1:, 1:], M.toarray()[1:, 1:])
    expected = spectrum[:3] if which == "SA" else [*spectrum[-2:], 1e14]
    w = compat.eigsh(with_corner(A, 1e14), 3, M, which=which)[0]
    assert np.allclose(w, expected, rtol=1e-8, atol=0)


@pytest.mark.parametrize("wrap", [lambda A: A, sla.aslinearoperator, mfree.asoperator])
def test_float32_values_a_million_times_below_the_largest(wrap):
    values = np.append(1e6, 0.97 ** np.arange(799))
    A = scipy.sparse.diags_array([values, *np.full((2, 799), 1e-3)], offsets=[0, 1, -1])
    A = A.tocsr().astype(np.float32)
    w, V = compat.eigsh(wrap(A), 4)
    assert w.dtype == V.dtype == np.float32
    assert np.allclose(w, np.linalg.eigvalsh(A.toarray().astype(float))[-4:], rtol=1e-6)
    A = gallery.with_singular_values(values[:400], (900, 400)).astype(np.float32)
    U, s, Vh = compat.svds(wrap(A), 4)
    assert U.dtype == s.dtype == Vh.dtype == np.float32
    assert np.allclose(s, np.linalg.svdvals(A.astype(float))[3::-1], rtol=1e-6)


@pytest.mark.parametrize("wrap", [lambda A: A, sla.aslinearoperator])
def test_svds_beside_a_huge_column(wrap, rng):
    A = draw(rng, (700, 500))
    rest = A[:, 1:] - np.outer(A[:, 0], A[:, 0] @ A[:, 1:]) / (A[:, 0] @ A[:, 0])
    A[:, 0] *= 1e15
    U, s, Vh = compat.svds(wrap(A), 4)
    assert np.allclose(s, [*np.linalg.svdvals(rest)[2::-1], np.linalg.norm(A[:, 0])], rtol=1e-8)
    assert np.allclose(U[:, :3].T @ A[:, 1:] @ Vh[:3, 1:].T, np.diag(s[:3]), atol=1e-6)


def test_smallest_singular_values_beside_a_penalty():
    U, s, Vh = compat.svds(A := with_corner(MESH, 1e14), 3, which="SM")
    assert np.allclose(s, np.linalg.eigvalsh(MESH[1:, 1:].toarray())[:3], rtol=1e-8)
    assert np.allclose((A @ Vh.T)[1:], (U * s)[1:])


def test_values_that_products_cannot_show_raise():
    with pytest.raises(sla.ArpackNoConvergence, match="drowned by rounding"):
        compat.eigsh(sla.aslinearoperator(with_corner(MESH, 1e14)), 3, which="SA")
    A = gallery.with_singular_values(np.append(1e6, 0.97 ** np.arange(399)), (900, 400))
    with pytest.raises(sla.ArpackNoConvergence, match="double precision") as caught:
        compat.svds(in_single_precision_only(A), 4)
    assert np.allclose(caught.value.eigenvalues, [1e12])


@pytest.mark.parametrize(
    "wrap",
    [lambda A: A, lambda A: A.astype(np.float32), sla.aslinearoperator, in_single_precision_only],
)
def test_true_zeros_come_back_without_factors(wrap, monkeypatch):
    monkeypatch.delattr("mfree.resolved.factors.SparseLU")
    L = MESH - scipy.sparse.diags_array(MESH.sum(axis=1))
    w = compat.eigsh(wrap(scipy.sparse.block_diag([L, L], "csr")), 3, which="SA")[0]
    assert np.allclose(w, [0, 0, 2 - 2 * math.cos(math.pi / 30)], rtol=0, atol=1e-6)


@pytest.mark.parametrize("grading", [0, 12])
def test_svds_beyond_the_rank(grading, rng):
    A = draw(rng, (600, 3)) @ draw(rng, (3, 500)) * np.logspace(0, -grading, 500)
    U, s, Vh = compat.svds(A, 6)
    assert np.allclose(s, np.linalg.svdvals(A)[5::-1], atol=1e-10)
    assert_orthonormal(U)
    assert_orthonormal(Vh.T)


def test_a_spectrum_that_decays_to_rounding_level_comes_back_quietly():
    K = kernel_matrix(gallery.points(800, 1), lengthscale=0.3)
    expected = np.linalg.eigvalsh(K)[-20:]
    for values in (compat.eigsh(K, 20)[0], compat.svds(sla.aslinearoperator(K), 20)[1]):
        assert np.abs(values - expected).max() < 2e-14 * expected[-1]


# Probes


def convection(n, corner, dtype):
    A = scipy.sparse.diags_array([-0.9, 2, -0.1], offsets=[-1, 0, 1], shape=(n, n))
    return with_corner(A, corner).astype(dtype)


@pytest.mark.parametrize("n", [10, 1000])
@pytest.mark.parametrize(
    ("corner", "dtype"), [(1e10, float), (1e30, float), (1e6, np.float32), (1e12, complex)]
)
def test_a_large_entry_does_not_hide_asymmetry(n, corner, dtype):
    A = convection(n, corner, dtype)
    for matrix in (A, A.toarray()):
        with pytest.raises(ValueError, match="not Hermitian"):
            mfree.logdet(matrix)
    assert mfree.asoperator(mfree.Inverse((A + A.T) / 2)).hermitian


def test_a_large_entry_hides_nothing_where_the_diagonal_is_no_guide():
    A = convection(1000, 1e10, float)
    saddle = scipy.sparse.block_array([[A, A[1:300].T], [A[1:300], None]])
    for matrix in (hidden(A), saddle):
        with pytest.raises(ValueError, match="not Hermitian"):
            mfree.eigh(matrix, 1)
    with pytest.raises(ValueError, match="not the adjoint"):
        mfree.svd(mfree.asoperator(A.dot, shape=A.shape, rmatvec=A.dot), 1)


@pytest.mark.parametrize("noise", [0, 1e-10, 1e-6])
@pytest.mark.parametrize("observed", [3, 30, 190])
def test_rows_that_are_mostly_rounding_raise_no_alarm(observed, noise):
    K = kernel_matrix(gallery.points(200), kind="matern32", lengthscale=0.1)
    seen = K[:observed, :observed] + noise * np.eye(observed)
    posterior = K - K[:, :observed] @ np.linalg.solve(seen, K[:observed])
    for matrix in (posterior, hidden(posterior)):
        assert np.allclose(mfree.eigh(matrix, 1).w, np.linalg.eigvalsh(posterior)[-1])


def test_block_products_are_compared_with_single_ones():
    def doubled(X):
        return 2 * (MESH @ X)

    with pytest.raises(ValueError, match=r"^matmat does not agree"):
        mfree.trace(hidden(MESH, matmat=doubled))
    with pytest.raises(ValueError, match=r"^rmatmat does not agree"):
        hidden(MESH, rmatmat=doubled).H @ np.zeros((750, 2))
    with pytest.raises(ValueError, match=r"^matmat does not agree"):
        mfree.trace(sla.LinearOperator(MESH.shape, MESH.dot, matmat=lambda X: MESH @ X[:, ::-1]))


def test_comparing_block_products_takes_one_product_and_allows_for_rounding(rng):
    def counted(v):
        calls.append(v)
        return MESH @ v

    calls, X = [], draw(rng, (750, 4))
    A = mfree.asoperator(counted, shape=MESH.shape, dtype=float, matmat=MESH.dot)
    assert_close(A @ (A @ X), MESH @ (MESH @ X))
    assert len(calls) == 1
    rounded = hidden(MESH, matmat=lambda X: MESH @ X.astype(np.float32))
    assert np.allclose(rounded @ X, MESH @ X, atol=1e-5)
    centring = hidden(np.eye(7) - 1 / 7, matmat=lambda X: X - X.mean(axis=0))
    assert np.allclose(centring @ np.ones((7, 2)), 0)


# Means and draws


def test_float32_pca_far_from_the_origin(rng):
    X = (draw(rng, (20000, 30)) + 1e5).astype(np.float32)
    pca, exact = PCA(3, svd_solver="randomized").fit(X), X.astype(float)
    variances = np.linalg.eigvalsh(np.cov(exact.T))[::-1]
    assert np.array_equal(pca.mean_, exact.mean(axis=0).astype(np.float32))
    assert np.allclose(pca.explained_variance_ratio_, variances[:3] / variances.sum(), rtol=1e-4)
    column = mfree.Centered(X) @ np.eye(30, 1, dtype=np.float32)
    assert np.abs(column[:, 0] - exact[:, 0] + exact[:, 0].mean()).max() < 3e-7


@pytest.mark.parametrize("kernel", [RBF(1.0), Matern(1.0, nu=1.5), Matern(0.3, nu=0.5)], ids=str)
def test_draws_on_many_points_are_as_narrow_and_as_smooth_as_the_posterior(kernel, rng):
    X, points = rng.random((600, 1)), np.linspace(0.1, 0.9, 1001)[:, None]
    model = GaussianProcessRegressor(kernel, alpha=0.1, optimizer=None).fit(X, np.zeros(600))
    cross = kernel(X, points)
    covariance = kernel(points) - cross.T @ np.linalg.solve(kernel(X) + 0.1 * np.eye(600), cross)
    draws = model.sample_y(points, 100)
    assert np.mean(draws**2) == pytest.approx(covariance.diagonal().mean(), rel=0.25)
    steps = np.diff(np.diff(covariance, axis=0), axis=1).diagonal()
    assert np.mean(np.diff(draws, axis=0) ** 2) == pytest.approx(steps.mean(), rel=0.25)


# A kernel's own function

RATE = 1.0


def decay(r):
    return np.exp(-RATE * r)


jitted_decay = numba.njit(decay)


@pytest.mark.parametrize(
    "kind",
    [decay, lambda r: jitted_decay(r), lambda r: np.exp(-scipy.special.xlogy(RATE * r, math.e))],
    ids=["compiled", "through a jitted function", "by NumPy"],
)
def test_a_kernel_keeps_the_variables_that_it_was_made_with(kind, monkeypatch):
    K = mfree.Kernel(np.float32([0, 1]), kind=kind)
    monkeypatch.setitem(globals(), "RATE", 5.0)
    for dtype in (np.float32, np.float64):
        assert np.allclose(K @ np.array([0, 1], dtype), [math.exp(-1), 1])


def test_a_kernel_keeps_them_in_a_closure_and_in_a_pickle(monkeypatch):
    rates, K = np.ones(1), mfree.Kernel([0, 1], kind=decay)
    closed = mfree.Kernel([0, 1], kind=lambda r: np.exp(-rates[0] * r))
    rates[0] = 5
    monkeypatch.setitem(globals(), "RATE", 5.0)
    for kernel in (closed, pickle.loads(pickle.dumps(K))):
        assert kernel.toarray()[0, 1] == pytest.approx(math.exp(-1))


def test_a_kernel_refuses_a_change_that_it_could_not_copy():
    settings = types.SimpleNamespace(rate=1.0)
    K = mfree.Kernel([0, 1], kind=lambda r: np.exp(-settings.rate * r))
    assert K.toarray()[0, 1] == pytest.approx(math.exp(-1))
    settings.rate = 5.0
    with pytest.raises(ValueError, match="changed its values"):
        K.toarray()


# SciPy's composites


@pytest.mark.parametrize("shape", [(6,), (6, 6), (2, 6), (6, 2), (3, 6, 6), (3, 6, 2)], ids=str)
@pytest.mark.parametrize("name", ["matvec", "rmatvec", "matmat", "rmatmat"])
def test_inside_scipys_composites_an_operator_is_as_scipys_own(name, shape, rng):
    matrix, x = draw(rng, (6, 6), complex), draw(rng, shape)
    ours, theirs = mfree.asoperator(matrix), sla.aslinearoperator(matrix)
    try:
        expected = getattr(theirs @ theirs + theirs, name)(x)
    except ValueError:
        return  # the installed SciPy does not take this shape
    assert_close(getattr(theirs @ ours + ours, name)(x), expected)
    if len(shape) < 3 and shape[0] == 6:
        assert_close(ours @ x, matrix @ x)


@pytest.mark.parametrize("tol", [0.1, 1e-2, 1e-3])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_loose_tolerance_is_not_taken_for_drowning(tol, dtype, monkeypatch):
    monkeypatch.delattr("mfree.resolved.found.Scale.of")
    L = mfree.gallery.laplacian((50, 60)).astype(dtype)
    truth = mfree.gallery.laplacian_eigenvalues((50, 60))[-8:]
    assert np.allclose(compat.eigsh(L, 8, tol=tol)[0], truth, 3 * tol)
    assert np.allclose(compat.svds(L, 8, tol=tol)[1], truth, 3 * tol)
