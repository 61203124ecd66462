"""`mfree.compat` beside SciPy itself."""

import inspect

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg as sla
from helpers import draw, residuals

from mfree import compat, gallery

L = gallery.laplacian((15, 10))
B = np.cos(np.arange(150.0))
INDEFINITE = gallery.with_eigenvalues(np.sinh(np.linspace(-2, 2.7, 40)))
MASS = gallery.with_eigenvalues(np.linspace(1, 2, 40), rng=1)


@pytest.mark.parametrize("name", compat.__all__)
def test_signatures_are_scipys(name):
    ours, theirs = (inspect.signature(getattr(m, name)).parameters for m in (compat, sla))
    for parameter in theirs.values():
        assert ours[parameter.name].default == parameter.default, parameter.name
    # In older versions of SciPy, rng is called random_state, or is absent.
    positional = [n for n, p in theirs.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert [n.replace("random_state", "rng") for n in positional] == list(ours)[: len(positional)]


@pytest.mark.parametrize("name", ["cg", "minres"])
@pytest.mark.parametrize("M", [None, sla.aslinearoperator(scipy.sparse.eye_array(150) / 4)])
def test_iterates_and_info_are_scipys(name, M):
    ours, theirs = [], []
    for module, seen in ((compat, ours), (sla, theirs)):
        options = {"maxiter": 5, "M": M, "callback": lambda x, seen=seen: seen.append(x.copy())}
        x, info = getattr(module, name)(L, B[:, None], np.ones(150) / 10, **options)
        assert (x.shape, info) == ((150,), 5)
    assert np.allclose(ours, theirs, rtol=0, atol=1e-12)
    x, info = getattr(compat, name)(L, B, "Mb", M=M, rtol=1e-10)
    assert info == 0
    assert residuals(L, x, B) <= 1e-10


def test_minres_subtracts_its_shift():
    x, info = compat.minres(L, B, shift=0.5, rtol=1e-10)
    assert info == 0
    assert np.allclose(L @ x - 0.5 * x, B)


def test_minres_gives_a_singular_system_its_least_squares_solution():
    matrix, b = np.diag([0.0, 1, 2, -3]), np.ones(4)
    x, info = compat.minres(matrix, b, rtol=1e-10)
    assert info == 0
    assert np.allclose(x[1:], [1, 0.5, -1 / 3])


@pytest.mark.parametrize("damp", [0, 0.7])
@pytest.mark.parametrize("has_start", [False, True])
def test_lsqr_returns_what_scipy_does(damp, has_start, rng):
    A, b, x0 = draw(rng, (80, 30)), draw(rng, 80), draw(rng, 30) if has_start else None
    ours, theirs = (m.lsqr(A, b, damp, 1e-12, 1e-12, x0=x0, iter_lim=200) for m in (compat, sla))
    assert (len(ours), ours[1]) == (10, 2)
    for index in (0, 3, 4):
        assert np.allclose(ours[index], theirs[index], rtol=1e-9, atol=1e-10)
    assert ours[5] == pytest.approx(np.hypot(np.linalg.norm(A), damp * 30**0.5), rel=0.4)
    assert ours[7] < 1e-9
    assert ours[8] == np.linalg.norm(ours[0])


def test_lsqr_codes_and_variances(rng):
    A = draw(rng, (80, 30))
    assert compat.lsqr(A, A @ np.ones(30))[1] == 1
    assert compat.lsqr(A, np.zeros(80))[1] == 0
    assert compat.lsqr(A, np.ones(80), iter_lim=2)[1:3] == (7, 2)
    variances = compat.lsqr(A, np.ones(80), calc_var=True)[9]
    assert np.allclose(variances, np.linalg.inv(A.T @ A).diagonal(), rtol=1e-2)


@pytest.mark.parametrize("which", ["LM", "SM"])
def test_svds_is_ascending_and_returns_the_chosen_vectors(which, rng):
    A = draw(rng, (40, 25))
    U, s, Vh = compat.svds(A, 3, which=which, random_state=np.random.RandomState(0))
    assert np.allclose(s, sla.svds(A, 3, which=which, ncv=24)[1])
    assert np.allclose(A @ Vh.T, U * s)
    assert np.allclose(compat.svds(A, 3, which=which, return_singular_vectors=False), s)
    assert compat.svds(A, 3, return_singular_vectors="u")[2] is None
    assert compat.svds(A, 3, return_singular_vectors="vh")[0] is None


@pytest.mark.parametrize("which", ["LM", "SM", "LA", "SA", "BE"])
@pytest.mark.parametrize("M", [None, MASS], ids=["standard", "general"])
@pytest.mark.parametrize(
    "options",
    [{}, *({"sigma": 0.37, "mode": mode} for mode in ("normal", "buckling", "cayley"))],
    ids=str,
)
def test_eigsh_chooses_and_orders_as_scipy_does(which, M, options):
    A = INDEFINITE + 4 * np.eye(40) * (options.get("mode") == "buckling")
    options = {"M": M, "which": which, "ncv": 39, **options}
    w, V = compat.eigsh(A, 5, **options)
    assert np.allclose(w, sla.eigsh(A, 5, **options)[0], rtol=1e-9)
    assert np.allclose(A @ V, (V if M is None else M @ V) * w, atol=1e-8)
    if "sigma" not in options:
        alone = (m.eigsh(A, 5, return_eigenvectors=False, **options) for m in (compat, sla))
        assert np.allclose(*alone)


def test_eigsh_takes_a_given_inverse_and_a_singular_mass():
    inverse = sla.LinearOperator(L.shape, sla.splu(L.tocsc()).solve, dtype=float)
    expected = gallery.laplacian_eigenvalues((15, 10))[:3]
    assert np.allclose(compat.eigsh(L, 3, sigma=0, OPinv=inverse)[0], expected)
    M = scipy.sparse.diags_array(np.arange(150.0) % 2)
    expected = 1 / scipy.linalg.eigvalsh(M.toarray(), L.toarray())[:-4:-1]
    assert np.allclose(compat.eigsh(L, 3, M, sigma=0)[0], expected)


def test_running_out_of_iterations_raises_scipys_error():
    for function in (compat.eigsh, compat.svds):
        with pytest.raises(sla.ArpackNoConvergence):
            function(gallery.laplacian(3000), 3, maxiter=1)


def test_an_option_that_cannot_be_honoured_raises():
    with pytest.raises(NotImplementedError, match="condition number"):
        compat.lsqr(L, B, conlim=10)
    with pytest.raises(NotImplementedError, match="SciPy's own"):
        compat.svds(L, options={"a": 1})


@pytest.mark.parametrize(("penalty", "dtype"), [(1e13, float), (1e20, float), (1e6, np.float32)])
def test_eigsh_resolves_small_values_beside_a_penalty(penalty, dtype):
    K = (L + scipy.sparse.diags_array(penalty * (np.arange(150) < 10))).astype(dtype)
    w, V = compat.eigsh(K, 3, sigma=0)
    assert w.dtype == V.dtype == dtype
    assert np.allclose(w, gallery.laplacian_eigenvalues((14, 10))[:3], rtol=1e-5)


def test_svds_resolves_float32_values_beside_a_huge_one(rng):
    A = draw(rng, (900, 700), np.float32) * np.float32([1e7] + [1] * 699)
    expected = np.linalg.svd(A.astype(float), compute_uv=False)[3::-1]
    assert np.allclose(compat.svds(A, 4)[1], expected, rtol=1e-5)


def test_lsqr_stops_early_where_scipy_does(rng):
    t = np.arange(400)
    G = np.exp(-((t[:, None] - t) ** 2) / 50)
    y = G @ np.sin(t / 20) + 0.05 * draw(rng, 400)
    ours, theirs = (m.lsqr(G, y, iter_lim=60)[0] for m in (compat, sla))
    assert np.linalg.norm(ours - theirs) < 0.01 * np.linalg.norm(theirs)


def test_cg_takes_a_negative_definite_matrix_and_preconditioner():
    x, info = compat.cg(-L, B, M=-scipy.sparse.eye_array(150) / 4, rtol=1e-10)
    assert info == 0
    assert residuals(-L, x, B) <= 1e-10
