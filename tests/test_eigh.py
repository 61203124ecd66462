import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from helpers import FORMS, draw, hidden, kernel_matrix, path_laplacian
from spectra import check_eigh, run_problem

import mfree
from mfree import eigh, gallery

TARGETS = [{}, {"which": "smallest"}, {"which": "magnitude"}, {"near": 0.4}]
each_form = pytest.mark.parametrize("wrap", FORMS)
each_target = pytest.mark.parametrize("target", TARGETS, ids=str)


def assert_values(result, expected, rtol=1e-8):
    assert (np.abs(result.w - expected) <= result.value_bounds).all()
    assert (result.value_bounds <= 4 * rtol * np.abs(expected).max()).all()


def test_bounds_hold_and_are_tight_on_known_spectra(searching_at_length, times):
    ratios = np.concatenate([run_problem(seed, eigh) for seed in range(1000, 1000 + 60 * times)])
    print(f"bound / error: {np.quantile(ratios, [0.5, 0.75, 0.9])} on {len(ratios)} values")
    assert np.median(ratios) < 100


@each_form
@each_target
@pytest.mark.parametrize(
    ("matrix", "k"),
    [
        (np.diag(np.append(np.linspace(0, 0.99, 195), np.ones(5))), 5),
        (np.eye(50), 4),
        (np.zeros((20, 20)), 3),
        (np.diag(np.arange(50.0)), 2),
        (gallery.with_eigenvalues([-2, -2, 0.4, 0.4, 2, 2, *np.linspace(-1, 1, 60)], dtype="D"), 4),
        (np.array([[-2.0]]), 1),
        (np.array([[1.0, 2], [2, 1]]), 1),
    ],
)
def test_repeated_values_and_tiny_matrices(matrix, k, wrap, target, either_way):
    check_eigh(eigh(wrap(matrix), k, **target), matrix, **target)


@pytest.mark.parametrize("wrap", [scipy.sparse.csr_array, hidden])
def test_a_path_beside_an_isolated_node(wrap, either_way):
    L = scipy.sparse.block_diag([path_laplacian(120), [[0.0]]])
    result = eigh(wrap(L), 3, which="smallest")
    assert_values(result, [0, 0, 4 * np.sin(np.pi / 240) ** 2])


@pytest.mark.parametrize(
    ("dims", "shift", "choice"),
    [((70, 70), 0, "LU"), ((70, 70), -3, "LU"), ((24, 24, 24), 0, "Chebyshev")],
)
def test_smallest_of_a_mesh_with_their_multiplicity(dims, shift, choice):
    A = gallery.laplacian(dims) + shift * mfree.Identity(np.prod(dims))
    result = eigh(A, 5, which="smallest")
    assert choice in result.method
    assert_values(result, gallery.laplacian_eigenvalues(dims)[:5] + shift, 1.5e-8)


@pytest.mark.parametrize(("wrap", "n"), [(scipy.sparse.csr_array, 5000), (hidden, 300)])
def test_near_an_exact_eigenvalue(wrap, n, searching):
    values = gallery.laplacian_eigenvalues(n)
    result = eigh(wrap(gallery.laplacian(n)), 3, near=values[n // 3])
    assert ("MINRES" if wrap is hidden else "LU") in result.method
    assert_values(result, values[n // 3 - 1 :][:3])


@each_form
@each_target
@pytest.mark.parametrize("mass", ["lumped", "consistent"])
def test_vibration_modes(mass, target, wrap, either_way):
    n = 90
    A = gallery.laplacian(n).toarray() + np.diag(np.linspace(0, 1, n))
    B = np.diag(np.linspace(1, 3, n)) if mass == "lumped" else 6 * np.eye(n) - A
    check_eigh(eigh(wrap(A), 3, B=wrap(B), **target), A, B, **target)


@pytest.mark.parametrize("scale", [1e20, 1e-20])
@pytest.mark.parametrize("which", ["largest", "smallest"])
def test_scaled_float32_matrix(which, scale, either_way):
    values = 0.95 ** np.arange(60)[::-1]
    w = eigh(gallery.with_eigenvalues(scale * values, dtype=np.float32), 4, which=which).w
    assert w.dtype == np.float32
    expected = values[-4:] if which == "largest" else values[:4]
    assert np.allclose(w / scale, expected, rtol=1e-4, atol=0)


def test_mass_matrix_of_another_dtype_and_scale(either_way):
    A = gallery.laplacian(80).toarray()
    B = 1e60 * gallery.with_eigenvalues(np.linspace(1, 4, 80), dtype=complex)
    check_eigh(eigh(A.astype(np.float32), 3, B=B, which="smallest"), A, B, which="smallest")


@pytest.mark.parametrize("which", ["largest", "smallest"])
def test_an_ill_conditioned_mass_matrix(which, either_way):
    A = gallery.with_eigenvalues(np.linspace(1, 2, 70))
    B = gallery.with_eigenvalues(np.geomspace(1e-5, 1, 70), rng=1)
    result, values = eigh(A, 2, B=B, which=which, rtol=0), 1 / scipy.linalg.eigvalsh(B, A)[::-1]
    expected = values[-2:] if which == "largest" else values[:2]
    assert (np.abs(result.w - expected) <= result.value_bounds).all()
    assert np.allclose(result.w, expected, rtol=1e-7)


def test_spectral_clustering():
    adjacency = gallery.power_law_graph(900)
    L, D = gallery.graph_laplacian(adjacency), scipy.sparse.diags_array(adjacency.sum(axis=1))
    result = eigh(L, 3, B=D, which="smallest", nullspace=np.ones(900))
    assert_values(result, scipy.linalg.eigvalsh(L.toarray(), D.toarray())[1:4])
    assert np.allclose(result.V.T @ D @ result.V, np.eye(3), atol=1e-13)
    assert np.abs(D.diagonal() @ result.V).max() < 1e-11


@pytest.mark.parametrize(
    ("sign", "target"), [(1, {"which": "smallest"}), (1, {"near": 0}), (-1, {})]
)
@each_form
def test_nullspace_is_left_out(wrap, sign, target, either_way):
    L = sign * path_laplacian(100).toarray()
    result = eigh(wrap(L), 2, nullspace=np.ones(100), **target)
    assert_values(result, np.sort(sign * 4 * np.sin(np.array([1, 2]) * np.pi / 200) ** 2))


def test_a_given_preconditioner_saves_products(searching):
    L = gallery.laplacian((40, 30))
    plain = eigh(hidden(L), 2, which="smallest", preconditioner=None)
    helped = eigh(hidden(L), 2, which="smallest", preconditioner=mfree.Inverse(L, shift=0.02))
    assert_values(helped, gallery.laplacian_eigenvalues((40, 30))[:2])
    assert helped.products < plain.products / 4


@pytest.mark.parametrize("target", [{"which": "smallest"}, {"near": 1.5}])
def test_nystrom_preconditions_small_and_interior_values(target, searching):
    values = np.concatenate([np.geomspace(1e5, 4, 60), np.linspace(4, 2, 238), [1.6, 1]])
    A = hidden(gallery.with_eigenvalues(values))
    result = eigh(A, 2, start=mfree.nystrom(A, 80), **target)
    assert "Nyström rank 80" in result.method
    assert_values(result, [1, 1.6], 1.5e-8)


@pytest.mark.parametrize("kind", ["gaussian", "matern32"])
def test_leading_pairs_of_a_kernel_start_from_nystrom(kind):
    X = gallery.points(1500)
    result = eigh(mfree.Kernel(X, kind=kind, lengthscale=0.3), 20)
    assert "Nyström start" in result.method
    check_eigh(result, kernel_matrix(X, kind=kind, lengthscale=0.3))


@pytest.mark.parametrize("which", ["largest", "smallest"])
def test_an_earlier_result_as_the_start(which, rng):
    matrix = gallery.with_eigenvalues(np.sinh(np.linspace(-3, 3, 600)))
    changed = matrix + np.diag(1e-7 * draw(rng, 600))
    starts = None, eigh(matrix, 3, which=which)
    cold, warm = (eigh(hidden(changed), 3, which=which, start=start) for start in starts)
    check_eigh(warm, changed, which=which)
    assert warm.products - warm.check_products < cold.products - cold.check_products


def test_all_pairs_by_default():
    matrix = gallery.with_eigenvalues(np.arange(-5.0, 25))
    assert_values(eigh(hidden(matrix)), np.arange(-5, 25), 1e-13)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 101}, "has 100 eigenvalues"),
        ({"k": 100, "nullspace": np.ones(100)}, "99 eigenvalues outside"),
        ({"nullspace": np.arange(100)}, "not 0"),
        ({"B": np.eye(3)}, "B has shape"),
        ({"B": np.triu(np.ones((100, 100)))}, "B is not Hermitian"),
        ({"B": np.full((100, 100), np.nan)}, "B is not a valid"),
        ({"B": -np.eye(100)}, "B is not positive definite"),
        ({"B": gallery.laplacian(100) - scipy.sparse.eye_array(100)}, "B is not positive definite"),
        ({"B": hidden(np.diag(np.linspace(-0.1, 1, 100)))}, "B is not positive definite"),
        ({"which": "LM"}, "which must be one of"),
        ({"which": "smallest", "near": 1}, "not both"),
    ],
)
def test_bad_arguments(options, message, either_way):
    with pytest.raises(ValueError, match=message):
        eigh(path_laplacian(100), **{"k": 2, **options})


def test_a_matrix_that_is_not_hermitian_is_refused(rng):
    with pytest.raises(ValueError, match="not Hermitian"):
        eigh(draw(rng, (30, 30)), 2)
