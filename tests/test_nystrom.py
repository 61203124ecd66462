import pickle

import numba
import numpy as np
import pytest
import scipy.sparse
from helpers import (
    DTYPES,
    RADIAL,
    SKETCHES,
    assert_close,
    assert_orthonormal,
    draw,
    hidden,
    kernel_matrix,
    residuals,
)

import mfree
from mfree import gallery, nystrom

DECAYING = 1 / np.arange(1.0, 201) ** 2
MATRIX = gallery.with_eigenvalues(DECAYING)


@pytest.mark.parametrize("wrap", [np.asarray, hidden])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sketch", SKETCHES)
def test_eigenpairs_lie_between_zero_and_the_matrix(sketch, dtype, wrap):
    matrix = gallery.with_eigenvalues(DECAYING, dtype=dtype)
    N = nystrom(wrap(matrix), 25, sketch=sketch)
    assert (N.U.shape, N.U.dtype, N.rank) == ((200, 25), dtype, 25)
    assert_orthonormal(N.U)
    assert (np.diff(N.eigenvalues) <= 0).all()
    assert N.eigenvalues[-1] > 0
    approximation = (N.U * N.eigenvalues) @ N.U.conj().T
    assert_close(N.toarray(), approximation)
    assert_close(N.diagonal(), approximation.diagonal())
    remainder = np.linalg.eigvalsh(matrix - approximation)
    assert remainder[0] > -50 * np.finfo(dtype).eps
    assert remainder[-1] < 20 * DECAYING[25]
    assert remainder[-1] <= N.error <= 5 * remainder[-1]


@pytest.mark.parametrize("sketch", ["gaussian", "uniform"])
def test_without_oversampling_it_is_the_textbook_formula(sketch):
    def record(v):
        seen.append(v.copy())
        return MATRIX @ v

    seen = []
    A = mfree.asoperator(record, shape=(200, 200), dtype=float)
    N = nystrom(A, 15, oversample=0, sketch=sketch)
    omega = np.transpose(seen[2:17])  # after the two that probe for symmetry
    C = MATRIX @ omega
    assert np.abs(N.toarray() - C @ np.linalg.pinv(omega.T @ C) @ C.T).max() < 1e-12


@numba.njit
def scaled(v, values):
    return values * v


def plain_and_jitted(values):
    options = {"shape": (len(values),) * 2, "args": (values,), "hermitian": True}
    return [mfree.asoperator(function, **options) for function in (scaled.py_func, scaled)]


@pytest.mark.parametrize("A", plain_and_jitted(1 / np.arange(1.0, 2001) ** 2))
def test_mean_trace_error_is_near_the_best(A):
    k, p, values = 20, 10, 1 / np.arange(1.0, 2001) ** 2
    errors = [values.sum() - nystrom(A, k, oversample=p, rng=seed).trace() for seed in range(20)]
    assert values[k:].sum() <= np.mean(errors) <= (1 + k / (p - 1)) * values[k:].sum()


@pytest.mark.parametrize("A", plain_and_jitted(1 / np.arange(1.0, 2001) ** 3))
def test_preconditioner_saves_four_fifths_of_the_iterations(A, rng):
    b, shift = draw(rng, 2000), 1e-7
    plain = mfree.pcg(A, b, shift=shift)
    preconditioned = mfree.pcg(A, b, shift=shift, preconditioner=nystrom(A, 400))
    assert 5 * preconditioned.iterations <= plain.iterations
    assert_close(preconditioned.x, b / (1 / np.arange(1.0, 2001) ** 3 + shift), 1e9)


@pytest.mark.parametrize("A", plain_and_jitted(0.9 ** np.arange(2000.0)))
def test_start_saves_lanczos_steps(A, rng):
    started = mfree.svd(A, 10, start=nystrom(mfree.Gram(A), 10))
    assert started.iterations < mfree.svd(A, 10).iterations
    assert started.iterations < mfree.svd(A, 10, start=draw(rng, (2000, 10))).iterations
    assert np.allclose(started.s, 0.9 ** np.arange(10), rtol=1e-13, atol=0)


def test_methods_agree_with_the_dense_approximation(rng):
    N, b, shift = nystrom(MATRIX, 30), draw(rng, (200, 2)), 1e-3
    shifted = N.toarray() + shift * np.eye(200)
    assert residuals(shifted, N.solve(b, shift), b).max() < 1e-12
    assert N.logdet(shift) == pytest.approx(np.linalg.slogdet(shifted)[1], rel=1e-12)
    assert N.trace() == pytest.approx(np.trace(N.toarray()), rel=1e-13)
    U, values = N.U, N.eigenvalues + shift
    expected = values[-1] * (U / values) @ U.T + np.eye(200) - U @ U.T
    assert_close(N.preconditioner(shift).toarray(), expected)
    assert N.preconditioner(shift).logdet() == pytest.approx(np.log(values / values[-1]).sum())
    with pytest.raises(ValueError, match="shift must be positive"):
        N.solve(b)


@pytest.mark.parametrize("sketch", SKETCHES)
@pytest.mark.parametrize(("true_rank", "rank"), [(0, 3), (5, 20), (5, 100), (60, 100)])
def test_rank_above_the_true_rank_is_exact(sketch, true_rank, rank):
    matrix = gallery.with_eigenvalues(np.arange(60) < true_rank)
    N = nystrom(matrix, rank, sketch=sketch)
    assert N.rank == min(rank, 60)
    assert_orthonormal(N.U)
    assert np.abs(N.toarray() - matrix).max() < 1e-13


@pytest.mark.parametrize("kind", RADIAL)
@pytest.mark.parametrize("sketch", SKETCHES)
def test_repeated_points(sketch, kind, rng):
    X = np.repeat(draw(rng, (6, 5)), 30, axis=0)
    N = nystrom(mfree.Kernel(X, kind=kind), 60, sketch=sketch)
    assert np.abs(N.toarray() - kernel_matrix(X, kind=kind)).max() < 1e-11


@pytest.mark.parametrize("sketch", ["importance", "pivoted"])
@pytest.mark.parametrize("wrap", [scipy.sparse.csr_array, hidden])
def test_weighted_sketches_find_the_few_columns_that_matter(sketch, wrap):
    values = np.where(np.arange(500) % 100 == 7, 1, 1e-9)
    assert np.allclose(nystrom(wrap(np.diag(values)), 5, sketch=sketch).eigenvalues, 1)


@pytest.mark.parametrize("wrap", [np.asarray, hidden])
@pytest.mark.parametrize("sketch", SKETCHES)
@pytest.mark.parametrize("negatives", [1, 20, 200])
def test_negative_eigenvalues_are_an_error(sketch, negatives, wrap):
    matrix = gallery.with_eigenvalues(np.where(np.arange(200) < negatives, -5.0, 1.0))
    with pytest.raises(ValueError, match="not positive semidefinite"):
        nystrom(wrap(matrix), 10, sketch=sketch)


@pytest.mark.parametrize("sketch", ["gaussian", "pivoted"])
@pytest.mark.parametrize("rtol", [1e-2, 1e-5, 1e-10])
def test_tolerance_finds_its_own_rank(sketch, rtol):
    values = 0.8 ** np.arange(300)
    matrix = gallery.with_eigenvalues(values)
    N = nystrom(matrix, rtol=rtol, sketch=sketch)
    assert np.linalg.norm(matrix - N.toarray(), 2) <= N.error <= rtol
    assert N.rank <= np.count_nonzero(values > rtol) + 8


def test_tolerance_that_the_rank_cannot_meet():
    with pytest.raises(mfree.ConvergenceError, match="Loosen rtol") as caught:
        nystrom(MATRIX, 5, rtol=1e-6)
    assert caught.value.result.rank == 5


def test_growing_reuses_every_product():
    small = nystrom(mfree.Gram(gallery.with_eigenvalues(DECAYING**0.5)), 20)
    large = small.grow(50)
    assert (small.products, large.products, small.rank, large.rank) == (30, 60, 20, 50)
    remainder = np.linalg.eigvalsh(MATRIX - large.toarray())
    assert remainder[0] > -1e-14
    assert remainder[-1] <= large.error < small.error / 2
    assert np.abs(large.grow(200).toarray() - MATRIX).max() < 1e-10


def test_a_kernel_is_pivoted_without_a_product(rng):
    N = nystrom(mfree.Kernel(draw(rng, (2000, 3))), 50)
    assert (N.products, N.method) == (0, "pivoted sketch of 60 columns")


def test_frozen_and_pickles_without_its_operator():
    N = nystrom(hidden(MATRIX), 5)
    copy = pickle.loads(pickle.dumps(N))
    assert np.array_equal(copy.toarray(), N.toarray())
    assert (copy.error, copy.products) == (N.error, N.products)
    with pytest.raises(AttributeError, match="frozen"):
        N.rank = 3
    with pytest.raises(ValueError, match="cannot grow"):
        copy.grow(6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rank": None}, "needs a rank"),
        ({"rank": 0}, "rank must be at least 1"),
        ({"rank": 2.5}, "rank must be an integer"),
        ({"sketch": "srht"}, "sketch must be one of"),
        ({"A": np.triu(MATRIX)}, "not Hermitian"),
        ({"A": MATRIX[:5]}, "square"),
        ({"memory": 1000}, "GB"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises((ValueError, TypeError, MemoryError), match=message):
        nystrom(**{"A": MATRIX, "rank": 5, **arguments})
