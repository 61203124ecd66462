import pickle

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
from helpers import draw, hidden, hidden_with_matmat, kernel_matrix, relative_error, residuals

import mfree
from mfree import gallery, pcg, solve
from mfree.backends.cpu import neighbours
from mfree.lowrank.woodbury import Woodbury
from mfree.operators.terms import Terms
from mfree.operators.toeplitz import CirculantBasis
from mfree.preconditioners.banded import Band, BandedCholesky
from mfree.preconditioners.dense_factor import DenseCholesky
from mfree.preconditioners.diagonalised import DiagonalisedInverse
from mfree.preconditioners.inverse_factor import InverseFactor
from mfree.preconditioners.jacobi import Jacobi


def mesh(dtype):
    twist = scipy.sparse.eye_array(72, k=9) * (0.3j if dtype is complex else 0.3)
    shifted = gallery.laplacian((8, 9)) + scipy.sparse.eye_array(72)
    return mfree.asoperator(shifted + twist + twist.conj().T)


def cloud():
    return mfree.Kernel(gallery.points(72), kind="matern32") + 0.01 * mfree.Identity(72)


def inverse_factor(A, neighbours, factor=None):
    terms = Terms.of(A)
    groups = terms.others[0][1].local().groups(8, neighbours, np.random.default_rng(0))
    rest = InverseFactor(terms, groups, A.dtype, "factor", factor)
    return rest if factor is None else Woodbury(A.domain, factor, rest, "both")


def low_rank_factor():
    N = mfree.nystrom(cloud().split_shift()[0], 4)
    return np.asfortranarray(N.U * N.eigenvalues**0.5)


def banded(A):
    return BandedCholesky(Terms.of(A), Band(Terms.of(A).sparse_rest()), A.dtype)


OWN = {
    "Jacobi": lambda: Jacobi(cloud().domain, np.arange(1.0, 73)[:, None]),
    "Nyström": lambda: mfree.nystrom(cloud(), 9).preconditioner(0.1),
    "FSAI": lambda: inverse_factor(mesh(float), 5),
    "complex FSAI": lambda: inverse_factor(mesh(complex), 5),
    "Vecchia": lambda: inverse_factor(cloud(), 10),
    "Nyström and Vecchia": lambda: inverse_factor(cloud(), 10, low_rank_factor()),
    "banded": lambda: banded(mesh(complex)),
    "circulant": lambda: DiagonalisedInverse(
        CirculantBasis(np.fft.ifft(np.geomspace(1, 50, 72))), np.dtype(complex), 0.5
    ),
    "cosine": lambda: DiagonalisedInverse(
        mfree.Convolution([[1, 2, 1]] * 3, (8, 9)).eigenbasis(is_squared=True), np.dtype(float), 0.5
    ),
    "dense": lambda: DenseCholesky(mesh(complex), np.dtype(complex), np.dtype(complex)),
    "dense in float32": lambda: DenseCholesky(cloud(), np.dtype("f"), np.dtype(float)),
}


@pytest.mark.parametrize("name", OWN)
def test_product_determinant_and_samples_describe_one_matrix(name, rng, monkeypatch):
    monkeypatch.setattr("mfree.preconditioners.dense_factor._panel_width", lambda n: 20)
    P = OWN[name]()
    inverse = P.toarray()
    assert relative_error(inverse, inverse.conj().T) < 1e-11
    assert relative_error(P @ np.eye(72)[5], inverse[:, 5]) < 1e-11
    assert P.logdet() == pytest.approx(-np.linalg.slogdet(inverse)[1], rel=1e-10)
    whitened = np.linalg.cholesky(inverse).conj().T @ P.sample(20_000, P.dtype, rng)
    assert np.abs(whitened @ whitened.conj().T / 20_000 - np.eye(72)).max() < 0.05


@pytest.mark.parametrize("build", [banded, lambda A: inverse_factor(A, 72)])
def test_factors_with_nothing_left_out_are_exact(build):
    A = mesh(complex) if build is banded else cloud()
    assert relative_error(build(A).toarray(), np.linalg.inv(A.toarray())) < 1e-9


@pytest.mark.parametrize("dtype", [float, complex])
def test_fsai_gives_a_unit_diagonal(dtype):
    # G A Gᴴ has ones on its diagonal, so GᴴG A has trace n.
    A = mesh(dtype)
    assert np.trace(inverse_factor(A, 5).toarray() @ A.toarray()) == pytest.approx(72)


def test_nearest_earlier_points(rng):
    X = draw(rng, (700, 5))
    found = neighbours._by_exhaustion(X, 6, range(len(X)))
    for i in (0, 3, 250, 699):
        expected = np.argsort(np.linalg.norm(X[:i] - X[i], axis=1))[:6]
        assert found[i].tolist() == [*expected, *[-1] * (6 - len(expected))]


def test_smooth_kernel_with_a_tiny_shift_takes_few_iterations():
    X = np.linspace(0, 1, 2000)
    solution = solve(mfree.Kernel(X, lengthscale=0.2), np.sin(6 * X), shift=1e-6, rtol=1e-6)
    assert solution.iterations <= 4
    assert "Nyström" in solution.method
    matrix = kernel_matrix(X, lengthscale=0.2) + 1e-6 * np.eye(2000)
    assert residuals(matrix, solution.x, np.sin(6 * X)) <= 1e-6


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_rough_kernel_gets_a_vecchia_factor(dtype, rng):
    X, b = gallery.points(4000).astype(dtype), draw(rng, (4000, 2), dtype)
    options = {"kind": "matern32", "lengthscale": 0.03}
    solution = solve(mfree.Kernel(X, **options), b, shift=1e-2, rtol=1e-3)
    assert "Vecchia" in solution.method
    plain = pcg(mfree.Kernel(X, **options), b, shift=1e-2, rtol=1e-3)
    assert 5 * solution.iterations <= plain.iterations
    matrix = kernel_matrix(X, **options) + 1e-2 * np.eye(4000)
    assert residuals(matrix, solution.x, b).max() < 1.1e-3


@pytest.mark.parametrize("kind", ["gaussian", "matern12"])
def test_algebra_gets_the_same_preconditioner_as_a_shift(kind, rng):
    X, b = gallery.points(1500), draw(rng, 1500)
    K = mfree.Kernel(X, kind=kind, lengthscale=0.3)
    plain = solve(K, b, shift=0.1)
    for A, factor in [
        (K + 0.1 * mfree.Identity(1500), 1),
        (2 * K + 0.2 * mfree.Identity(1500), 2),
    ]:
        solution = solve(A, b)
        assert (solution.method, solution.iterations) == (plain.method, plain.iterations)
        assert relative_error(factor * solution.x, plain.x) < 1e-7
    noise = rng.uniform(0.1, 10, 1500)
    uneven = solve(K + mfree.Diagonal(noise), b)
    assert uneven.iterations <= plain.iterations + 2
    assert residuals(kernel_matrix(X, None, kind, 0.3) + np.diag(noise), uneven.x, b) < 1.5e-8


@pytest.mark.parametrize("kind", ["gaussian", "matern12"])
def test_path_of_shifts_on_a_kernel(kind, rng):
    X, b, shifts = gallery.points(1200), draw(rng, 1200), [1.0, 1e-2, 1e-4]
    solution = solve(mfree.Kernel(X, kind=kind, lengthscale=0.3), b, shift=shifts)
    assert solution.iterations < 30
    for x, shift in zip(solution.x, shifts, strict=True):
        assert residuals(kernel_matrix(X, None, kind, 0.3) + shift * np.eye(1200), x, b) < 1.5e-8


def test_kernel_function_that_is_not_definite(rng):
    X, b = gallery.points(400), draw(rng, 400)
    solution = solve(mfree.Kernel(X, kind=lambda r: r), b)
    assert residuals(kernel_matrix(X, kind=lambda r: r), solution.x, b) < 1.5e-8


def test_memory_cap_is_kept(rng):
    K, b = mfree.Kernel(gallery.points(2000), lengthscale=0.05), draw(rng, 2000)
    solution = solve(K, b, shift=1.0, memory=2e6)
    assert 0 < solution.preconditioner.basis.nbytes <= 2e6
    assert solve(K, b, shift=1.0, memory=0).preconditioner is None


def test_well_conditioned_systems_get_no_preconditioner(rng):
    matrix, b = gallery.with_eigenvalues(np.linspace(1, 4, 500)), draw(rng, 500)
    for A in (matrix, hidden(matrix), gallery.laplacian(500) + scipy.sparse.eye_array(500)):
        assert solve(A, b).preconditioner is None


def test_slow_solve_builds_a_sketch_and_continues(rng):
    matrix, b = gallery.with_eigenvalues(1 / np.arange(1.0, 801) ** 3), draw(rng, (800, 6))
    for A in (matrix, hidden_with_matmat(matrix)):
        solution = solve(A, b, shift=1e-6)
        assert "Nyström" in solution.method
        assert 5 * solution.iterations < pcg(A, b, shift=1e-6).iterations
        assert residuals(matrix + 1e-6 * np.eye(800), solution.x, b).max() < 1.5e-8


def test_expensive_callable_is_reorthogonalised(rng):
    values, b = 1 / np.arange(1.0, 1501) ** 3 + 1e-6, draw(rng, 1500)
    solution = solve(lambda v: values * v, b)
    cheap = pcg(mfree.asoperator(lambda v: values * v, shape=(1500, 1500), cost=1500), b)
    assert "reorthogonalised" in solution.method
    assert 3 * solution.products < cheap.products
    assert relative_error(solution.x, b / values) < 1e-7


@pytest.mark.parametrize(("memory", "choice"), [(None, "banded Cholesky"), (3e6, "FSAI")])
def test_stiff_sparse_matrix(memory, choice, rng):
    L = gallery.laplacian((50, 50))
    plate, b = L @ L, draw(rng, 2500)
    solution = solve(plate, b, memory=memory)
    assert choice in solution.method
    assert solution.iterations < pcg(plate, b, preconditioner="jacobi").iterations / 1.5
    assert residuals(plate, solution.x, b) < 1.5e-8


def test_preconditioner_can_be_reused_here_and_in_scipy(rng):
    K, b = mfree.Kernel(gallery.points(1500), kind="matern32", lengthscale=0.1), draw(rng, 1500)
    first = solve(K, b, shift=1e-2)
    P = pickle.loads(pickle.dumps(first)).preconditioner
    assert solve(K, b, shift=1e-2, preconditioner=P).iterations <= first.iterations
    A = K + 1e-2 * mfree.Identity(1500)
    x, info = scipy.sparse.linalg.cg(A, b, M=P, rtol=1e-8, maxiter=first.iterations + 3)
    assert info == 0
    assert relative_error(x, first.x) < 1e-6


def test_users_own_preconditioner(rng):
    L, b = gallery.laplacian((20, 20)), draw(rng, 400)
    exact = scipy.sparse.linalg.splu(L.tocsc()).solve
    for given in (
        exact,
        scipy.sparse.linalg.LinearOperator(L.shape, exact),
        np.linalg.inv(L.toarray()),
    ):
        assert pcg(L, b, preconditioner=given).iterations == 1


@pytest.mark.parametrize("offset", [0, 1e7])  # far out, float32 cannot tell near points apart
def test_float32_products_cost_no_accuracy(offset, rng):
    X, b = gallery.points(4000, 4, kind="clustered") + offset, draw(rng, (4000, 2))
    options = {"kind": "matern12", "lengthscale": 0.2}
    solution = solve(mfree.Kernel(X, **options), b, shift=1e-3, rtol=1e-11)
    assert "float32 products" in solution.method
    assert solution.iterations < 80
    assert residuals(kernel_matrix(X, **options) + 1e-3 * np.eye(4000), solution.x, b).max() < 2e-11


LAGS = np.arange(1201)
TOEPLITZ = {
    "decaying": (1 + (LAGS / 5) ** 2) ** -0.8,
    "complex": np.exp(-LAGS / 300 + 0.4j * LAGS),
    "second differences": 2.0 * (LAGS == 0) - (LAGS == 1),
}


@pytest.mark.parametrize("name", TOEPLITZ)
def test_a_toeplitz_matrix_gets_a_circulant(name, rng):
    A, b = 2 * mfree.Toeplitz(TOEPLITZ[name]), draw(rng, 1201)
    matrix, shifts = 2 * scipy.linalg.toeplitz(TOEPLITZ[name]), [0, 0.5]
    solution = solve(A, b, shift=shifts)
    assert "circulant" in solution.method
    assert solution.iterations < pcg(A, b).iterations / 5
    for x, shift in zip(solution.x, shifts, strict=True):
        assert residuals(matrix + shift * np.eye(1201), x, b) < 1.5e-8
    estimate = mfree.logdet(A, preconditioner=solve(A, b).preconditioner, atol=3)
    assert abs(estimate.value - np.linalg.slogdet(matrix)[1]) < 2 * estimate.error


@pytest.mark.parametrize(
    ("n", "shift", "stored"), [(300, 1e-8, "float64"), (1600, 1e-4, "float32")]
)
def test_a_small_or_stubborn_kernel_gets_a_dense_factor_if_memory_allows(n, shift, stored, rng):
    X, b = gallery.points(n, 12, kind="normal"), draw(rng, (n, 2))
    K, matrix = mfree.Kernel(X, lengthscale=3), kernel_matrix(X, lengthscale=3) + shift * np.eye(n)
    solution = solve(K, b, shift=shift)
    assert f"dense Cholesky factor in {stored}" in solution.method
    assert residuals(matrix, solution.x, b).max() < 1.5e-8
    assert "dense" not in solve(K, b, shift=shift, memory=2 * n * n, rtol=0.1).method


@pytest.mark.parametrize("last", [1, 1e-5])
def test_a_singular_matrix_gets_no_dense_factor(last, rng):
    null = np.append(draw(rng, 59), last)
    projection = np.eye(60) - np.outer(null, null) / (null @ null)
    matrix = projection @ gallery.with_eigenvalues(np.linspace(1, 2, 60)) @ projection
    b = matrix @ draw(rng, 60) + 1e-11 * null
    assert relative_error(solve(matrix, b).x, np.linalg.pinv(matrix, 1e-10) @ b) < 1e-7


@pytest.mark.parametrize("scale", [1e-60, 1e42, None])
def test_a_dense_factor_of_extreme_terms_or_of_an_unknown_diagonal(scale, rng):
    X, b = gallery.points(1600, 12, kind="normal"), draw(rng, (1600, 8))
    matrix = kernel_matrix(X, lengthscale=3)
    A = mfree.asoperator(scale * matrix) / scale if scale else mfree.Kernel(X, X + 0, lengthscale=3)
    solution = solve(A, b, shift=1e-4)
    assert "dense" in solution.method
    assert solution.iterations < 100
    assert residuals(matrix + 1e-4 * np.eye(1600), solution.x, b).max() < 1.5e-8
