"""`"inv"` and `"log"` of a matrix that is proven definite, which go through a preconditioner."""

import numpy as np
import pytest
import scipy.sparse
from helpers import DTYPES, draw, hidden, kernel_matrix, relative_error

import mfree
from mfree import ConvergenceError, diagonal, funm_multiply, gallery, trace

N, SHIFT = 1500, 1e-2
NO_FORMING = {"memory": 2.5e7}  # less than three copies of the matrix
X = gallery.points(N)
K, DENSE = mfree.Kernel(X, lengthscale=0.3), kernel_matrix(X, lengthscale=0.3)
VALUES, VECTORS = np.linalg.eigh(DENSE)
INVERSE = VECTORS / (VALUES + SHIFT) @ VECTORS.T


def uneven_graph(dtype):
    """A diagonally dominant matrix whose diagonal spans three decades."""
    edges = scipy.sparse.triu(gallery.power_law_graph(N)).astype(dtype)
    edges.data *= np.exp(1j * np.arange(edges.nnz)) if edges.dtype.kind == "c" else 1
    edges = edges + edges.conj().T
    degrees = scipy.sparse.diags_array(abs(edges).sum(axis=1) + 0.3)
    return (degrees - edges).astype(dtype)


def is_near(estimate, truth):
    """Within a wider interval than the 95% one, since a single seed may well miss that."""
    return np.all(np.abs(estimate.value - truth) <= 1.6 * estimate.error)


@pytest.mark.parametrize(("f", "function"), [("inv", np.reciprocal), ("log", np.log)])
@pytest.mark.parametrize("shift", [SHIFT, [1e-1, 1e-3, 1e-2]])
def test_traces_of_a_kernel(f, function, shift):
    estimate = trace(K, f, shift=shift, rtol=5e-3, **NO_FORMING)
    assert is_near(estimate, function(np.add.outer(VALUES, shift)).sum(axis=0))
    assert "Nyström" in estimate.method
    assert estimate.products < 200 * np.size(shift)


def test_diagonal_of_a_kernel():
    estimate = diagonal(K, "inv", shift=SHIFT, rtol=0.05, **NO_FORMING)
    assert np.mean(np.abs(estimate.value - INVERSE.diagonal()) <= estimate.error) > 0.93
    assert estimate.products < 1000


def test_product_with_a_kernel(rng):
    b = np.column_stack([1e100 * draw(rng, N), np.zeros(N), 1e-100 * VECTORS[:, -1]])
    product = funm_multiply(K, "inv", b, shift=SHIFT)
    for j in (0, 2):
        assert relative_error(product.x[:, j], INVERSE @ b[:, j]) <= product.error[j] <= 1.5e-8
    assert product.products < 60


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("power", [-1, 0, 1])
def test_sparse_matrices_at_any_scale(dtype, power, rng):
    scale = float(np.finfo(dtype).max) ** (0.45 * power)
    A, b = uneven_graph(dtype) * scale, draw(rng, N, dtype)
    inverse = np.linalg.inv(A.toarray().astype(np.promote_types(dtype, float)))
    product = funm_multiply(A, "inv", b)
    assert product.x.dtype == dtype
    assert relative_error(product.x, inverse @ b) <= product.error
    total, entries = (
        f(A, "inv", rtol=r, **NO_FORMING) for f, r in ((trace, 0.02), (diagonal, 0.3))
    )
    assert is_near(total, inverse.trace().real)
    assert np.mean(np.abs(entries.value - inverse.diagonal()) <= entries.error) > 0.93
    assert all("CG with" in result.method for result in (product, total, entries))


def test_a_loose_bound_does_not_spoil_a_flat_spectrum(rng):
    factor, b = draw(rng, (3 * N // 2, N // 2)), draw(rng, N // 2)
    product = funm_multiply(mfree.Gram(factor), "inv", b, shift=1e-12)
    assert relative_error(product.x, np.linalg.solve(factor.T @ factor, b)) < 1.5e-8


@pytest.mark.parametrize("budget", [210, 400])
def test_budgets_hold_with_honest_errors(budget, rng):
    factor = draw(rng, (N, N)) / np.arange(1, N + 1) ** 0.5
    A, b = mfree.Gram(hidden(factor, matmat=factor.dot)), draw(rng, (N, 8))
    inverse = np.linalg.inv(factor.T @ factor + SHIFT * np.eye(N))
    options = {"shift": SHIFT, "budget": budget, **NO_FORMING}
    for function, truth in ((trace, inverse.trace()), (diagonal, inverse.diagonal())):
        estimate = function(A, "inv", **options)
        assert estimate.products <= budget
        assert np.mean(np.abs(estimate.value - truth) <= estimate.error) > 0.93
    assert mfree.logdet(A, **options).products <= budget
    with pytest.raises(ConvergenceError, match="raise budget") as caught:
        funm_multiply(A, "inv", b, **options)
    result = caught.value.result
    assert result.products <= budget
    assert relative_error(result.x[:, 0], inverse @ b[:, 0]) <= result.error[0]


@pytest.mark.parametrize("budget", [500, 1000, 2000])
def test_a_last_batch_does_not_spoil_the_others(budget):
    estimate = trace(K, "inv", shift=[SHIFT, 0.1], budget=budget, **NO_FORMING)
    assert is_near(estimate, (1 / np.add.outer(VALUES, [SHIFT, 0.1])).sum(axis=0))
    assert (estimate.error < 0.005 * estimate.value).all()


@pytest.mark.parametrize("function", [trace, diagonal])
def test_a_batch_that_a_callback_cuts_short_is_left_out(function):
    options = {"shift": SHIFT, "budget": 2000, "rng": 0, **NO_FORMING}
    truth, errors = INVERSE.trace() if function is trace else INVERSE.diagonal(), []
    for stop in range(150, 400, 50):
        estimate = function(K, "inv", callback=lambda p, stop=stop: p.products > stop, **options)
        assert np.mean(np.abs(estimate.value - truth) <= 1.6 * estimate.error) > 0.93
        errors.append(np.mean(estimate.error))
    assert max(errors) < 2 * errors[0]


def test_a_sparse_gram_matrix_far_above_its_shift_takes_lanczos_s_steps(rng):
    factor = scipy.sparse.csr_array(draw(rng, (3 * N, N)) * (rng.random((3 * N, N)) < 0.005))
    A, b = mfree.Gram(factor), draw(rng, N)
    by_name, by_values = (
        funm_multiply(A, f, b, shift=1e-6, rtol=1e-2) for f in ("inv", np.reciprocal)
    )
    assert by_name.method == by_values.method


def test_a_huge_b(rng):
    b = draw(rng, N)
    product = funm_multiply(K, "inv", 1e170 * b, shift=SHIFT)
    assert relative_error(product.x / 1e170, INVERSE @ b) < 1.5e-8


def test_a_gram_matrix_with_a_negated_adjoint(rng):
    weights = np.geomspace(1, 100, N)
    B = mfree.asoperator(lambda v: weights * v, shape=(N, N), rmatvec=lambda u: -weights * u)
    with pytest.raises(ValueError, match="check B's rmatvec"):
        funm_multiply(mfree.Gram(B), "inv", draw(rng, N), shift=1)
