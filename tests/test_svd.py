import numpy as np
import pytest
import scipy.sparse
from helpers import FORMS, assert_close, assert_orthonormal, draw, hidden, kernel_matrix
from spectra import check_svd, run_problem

import mfree
from mfree import gallery, svd

DECAYING = 0.8 ** np.arange(90)
GRADED = 10.0 ** -np.arange(0, 16, 2)
each_form = pytest.mark.parametrize("wrap", FORMS)


def test_bounds_hold_and_are_tight_on_known_spectra(searching_at_length, times):
    ratios = np.concatenate([run_problem(seed, svd) for seed in range(60 * times)])
    print(f"bound / error: {np.quantile(ratios, [0.5, 0.75, 0.9])} on {len(ratios)} values")
    assert np.median(ratios) < 100


@each_form
@pytest.mark.parametrize(
    ("matrix", "k"),
    [
        (np.diag(np.append(np.linspace(0, 0.99, 195), np.ones(5))), 5),
        (np.eye(50), 4),
        (np.zeros((30, 20)), 3),
        (gallery.with_singular_values(GRADED, (200, 100)), 6),
        (gallery.with_singular_values([3, 2, 1], (60, 40)), 10),
        (gallery.with_singular_values([3, 2, 1], (60, 40)), 40),
        (np.array([[-2.0]]), 1),
        (np.array([[3.0, 4.0]]), 1),
    ],
)
def test_repeated_zero_and_graded_values(matrix, k, wrap, either_way):
    result = svd(wrap(matrix), k)
    assert np.abs(result.s - np.linalg.svd(matrix, compute_uv=False)[:k]).max() < 1e-12
    check_svd(result, matrix)


@each_form
@pytest.mark.parametrize("route", ["auto", "dilation", "gram", "cogram"])
@pytest.mark.parametrize("shape", [(50, 50), (70, 50), (50, 70)])
def test_zero_values_get_valid_vectors_on_each_route(shape, route, wrap, searching):
    matrix = np.eye(*shape) * np.arange(shape[1])
    result = svd(wrap(matrix), 2, which="smallest", route=route)
    assert np.allclose(result.s, [1, 0], rtol=0, atol=1e-10)
    check_svd(result, matrix, which="smallest")
    matrix = gallery.with_singular_values([3, 2, 1], shape)
    result = svd(wrap(matrix), 6, route=route)
    assert {"gram": "AᴴA", "cogram": "AAᴴ", "dilation": "H(A)"}.get(route, "") in result.method
    check_svd(result, matrix)


@each_form
def test_smallest_of_a_graded_matrix(wrap, searching_at_length):
    matrix = gallery.with_singular_values(np.geomspace(1e-8, 1, 100), (100, 100))
    assert svd(wrap(matrix), 1, which="smallest").s[0] == pytest.approx(1e-8, rel=1e-4)


def test_a_gram_route_says_what_it_loses_and_auto_does_not():
    matrix = gallery.with_singular_values(GRADED, (900, 800))
    with pytest.raises(mfree.ConvergenceError, match='route="auto"'):
        svd(matrix, 6, route="gram")
    result = svd(matrix, 6)
    assert "H(A)" in result.method
    assert np.abs(result.s - GRADED[:6]).max() < 1e-14


@pytest.mark.parametrize("wrap", [scipy.sparse.csr_array, hidden])
@pytest.mark.parametrize("target", [{"which": "smallest"}, {"near": 1.3}])
def test_small_and_interior_values_of_a_difference_matrix(target, wrap):
    n = 4000 if wrap is not hidden else 150
    D = scipy.sparse.eye_array(n + 1, n) - scipy.sparse.eye_array(n + 1, n, k=-1)
    values = np.sqrt(gallery.laplacian_eigenvalues(n))
    expected = np.sort(values[np.argsort(np.abs(values - target.get("near", 0)))[:3]])[::-1]
    result = svd(wrap(D), 3, route="dilation", **target)
    assert (np.abs(result.s - expected) <= result.value_bounds).all()
    assert (result.value_bounds < 1e-8 * expected).all()
    assert wrap is hidden or "LU" in result.method


@pytest.mark.parametrize("shape", [(40, 25), (25, 40), (30, 30)])
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_complete_forms(shape, dtype):
    matrix = gallery.with_singular_values(np.linspace(3, 1, 7), shape, dtype=dtype)
    (m, n), least = shape, min(shape)
    sizes = {"thin": (least,) * 3, "compact": (7,) * 3, "full": (m, least, n)}
    for form, (columns, count, rows) in sizes.items():
        U, s, Vh = svd(hidden(matrix), form=form)
        assert (U.shape, s.shape, Vh.shape) == ((m, columns), (count,), (rows, n))
        assert_orthonormal(U)
        assert_orthonormal(Vh.T)
        assert_close(U[:, :count] * s @ Vh[:count], matrix)
    assert svd(np.zeros(shape), form="compact").U.shape == (m, 0)


def test_compact_form_of_a_matrix_too_large_to_form(rng):
    U, V = draw(rng, (200_000, 3)), draw(rng, (100_000, 3))
    expected = np.linalg.svd(np.linalg.qr(U)[1] @ np.linalg.qr(V)[1].T, compute_uv=False)
    assert np.allclose(svd(mfree.LowRank(U, V), form="compact").s, expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("cutoff", "k", "count"), [(0.5, None, 4), (1e-4, None, 42), (1e-4, 20, 20)]
)
def test_cutoff(cutoff, k, count, either_way):
    matrix = gallery.with_singular_values(DECAYING, (300, 200))
    result = svd(matrix, k, cutoff=cutoff)
    assert len(result.s) == count
    check_svd(result, matrix)


def test_bounds_are_quadratic_where_there_is_a_gap(searching):
    matrix = gallery.laplacian(300) ** 2 + scipy.sparse.diags_array(50 * 0.8 ** np.arange(300))
    result = svd(matrix, 4, rtol=1e-4)
    assert (result.value_bounds <= np.maximum(result.residuals**2 * 10, 1e-11)).all()
    assert (result.angle_bounds < 1e-2).all()


def test_uncertainty_widens_the_bounds_to_hold_for_the_true_matrix(rng):
    true, noise = gallery.with_singular_values(DECAYING, (100, 90)), draw(rng, (100, 90))
    result = svd(true + 1e-3 * noise / np.linalg.norm(noise, 2), 4, uncertainty=1e-3)
    assert (np.abs(result.s - DECAYING[:4]) <= result.value_bounds).all()
    assert (result.value_bounds < 1.01e-3).all()
    vectors = np.linalg.svd(true)[0][:, :4]
    sines = np.sqrt(1 - np.sum(vectors * result.U, axis=0) ** 2)
    assert ((sines > 1e-5) & (sines < result.angle_bounds) & (result.angle_bounds < 0.1)).all()


@pytest.mark.parametrize("shape", [(700, 500), (500, 700)])
def test_an_earlier_result_as_the_start(shape, rng):
    matrix = gallery.with_singular_values(1 / np.arange(1.0, 501) ** 0.5, shape)
    changed = matrix + 1e-9 * draw(rng, shape)
    cold, warm = (svd(hidden(changed), 3, start=start) for start in (None, svd(matrix, 3)))
    check_svd(warm, changed)
    assert warm.products - warm.check_products < cold.products - cold.check_products


def test_nystrom_is_taken_as_the_start_of_a_kernel():
    X = gallery.points(1500)
    result = svd(mfree.Kernel(X, lengthscale=0.3), 10)
    assert "Nyström start" in result.method
    check_svd(result, kernel_matrix(X, lengthscale=0.3))


def test_nystrom_preconditions_small_values(searching):
    values = np.concatenate([np.geomspace(1e3, 2, 60), np.linspace(2, 1, 438), [0.9, 0.8]])
    A = hidden(gallery.with_singular_values(values, (600, 500)))
    plain = svd(A, 2, which="smallest")
    helped = svd(A, 2, which="smallest", start=mfree.nystrom(mfree.Gram(A), 80))
    assert np.allclose([plain.s, helped.s], [0.9, 0.8], rtol=1e-10)
    assert helped.products < plain.products / 2


def test_adjoint_is_checked():
    right = mfree.asoperator(np.cumsum, shape=(30, 30), rmatvec=lambda u: np.cumsum(u[::-1])[::-1])
    assert svd(right, 1).s[0] == pytest.approx(1 / (2 * np.sin(np.pi / 122)), rel=1e-13)
    with pytest.raises(ValueError, match="rmatvec is not the adjoint"):
        svd(mfree.asoperator(np.cumsum, shape=(30, 30), rmatvec=np.cumsum), 1)
    with pytest.raises(TypeError, match="rmatvec="):
        svd(mfree.asoperator(np.cumsum, shape=(30, 30)), 1)


@pytest.mark.parametrize("target", [{}, {"which": "smallest"}, {"near": 0.5}])
@pytest.mark.parametrize(
    ("dtype", "scale"), [("f", 1e20), ("f", 1e-20), ("d", 1e150), ("d", 1e-150)]
)
def test_scaled_matrix(dtype, scale, target, either_way):
    matrix = (scale * gallery.with_singular_values(0.95 ** np.arange(60), (70, 60))).astype(dtype)
    target = {"near": 0.5 * scale} if "near" in target else target
    result = svd(scipy.sparse.csr_array(matrix), 4, **target)
    assert result.U.dtype == result.s.dtype == result.Vh.dtype == dtype
    assert (result.value_bounds < 1e-3 * result.s).all()
    check_svd(result, matrix, **target)


def test_signs_do_not_depend_on_the_start(searching):
    matrix = gallery.with_singular_values(DECAYING, (100, 90), dtype=complex)
    assert np.allclose(svd(matrix, 3, rng=1).U, svd(matrix, 3, rng=2).U, atol=1e-6)


def test_a_start_that_misses_the_largest_value_is_corrected(searching):
    matrix = np.diag(DECAYING)[:80]
    assert np.allclose(svd(matrix, 3, start=np.eye(90)[:, 1:4]).s, DECAYING[:3])


def test_an_unfinished_run_claims_no_bounds():
    with pytest.raises(mfree.ConvergenceError, match="Raise maxiter") as caught:
        svd(gallery.laplacian(2000), 3, maxiter=10)
    assert caught.value.result.U.shape == (2000, 3)
    assert np.isinf(caught.value.result.value_bounds).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"k": 5}, "has 4 singular values"),
        ({"k": 2, "start": np.ones(5)}, "start has shape"),
        ({"k": 2, "form": "full"}, "holds every triplet"),
        ({"k": 2, "near": 1, "which": "smallest"}, "not both"),
        ({"k": 2, "near": -1}, "near must be at least 0"),
        ({"cutoff": 1.5}, "below 1"),
        ({"cutoff": 0.5, "which": "smallest"}, "keeps the largest"),
        ({"route": "fast"}, "route must be one of"),
    ],
)
def test_bad_arguments(options, message, rng):
    with pytest.raises(ValueError, match=message):
        svd(draw(rng, (5, 4)), **options)


def test_what_cannot_fit_is_refused_with_its_size():
    tall = scipy.sparse.eye_array(10**6, 3)
    for A, options in [
        (mfree.Identity(10**6), {}),
        (mfree.Identity(10**6), {"k": 10**5}),
        (tall, {"form": "full"}),
        (tall, {"k": 1, "memory": 1e6}),
    ]:
        with pytest.raises(MemoryError, match="GB"):
            svd(A, **options)


@pytest.mark.usefixtures("either_way")
def test_vectors_stay_orthonormal_where_divide_and_conquer_loses_that(monkeypatch):
    matrix, exact = gallery.with_singular_values(0.9 ** np.arange(60), (80, 60)), np.linalg.svd

    def skewed(*arguments):
        left, values, right = exact(*arguments)
        return left, values, right + 1e-11 * right[0]

    with monkeypatch.context() as patch:
        patch.setattr(np.linalg, "svd", skewed)
        result = svd(matrix, 5, route="dilation")
    check_svd(result, matrix)
