"""Parts of the spectrum that a Lanczos run has not reached, and on which f does what matters."""

import math

import numpy as np
import pytest
import scipy.fft
import scipy.linalg
import scipy.sparse
from helpers import hidden, relative_error

from mfree import ConvergenceError, diagonal, funm_multiply, gallery, trace

SIDE = 30
GRID = gallery.laplacian((SIDE, SIDE))
_LINE = 2 - 2 * np.cos(np.arange(1, SIDE + 1) * np.pi / (SIDE + 1))
VALUES = np.add.outer(_LINE, _LINE)
NO_FORMING = {"memory": 1e7}
FUNCTIONS = {
    "step at the top": lambda x: 1.0 * (x > 7.9),
    "step at the bottom": lambda x: 1.0 * (x < 0.03),
    "bump": lambda x: np.exp(-(((x - 7.95) / 0.005) ** 2)),
    "ramp": lambda x: np.maximum(x - 7.8, 0),
    "step on a constant": lambda x: 1 + 1e3 * (x > 7.9),
    "step on a line": lambda x: x + 1e3 * (x > 7.9),
}
each_function = pytest.mark.parametrize("f", FUNCTIONS.values(), ids=FUNCTIONS)
each_form = pytest.mark.parametrize("form", [lambda A: A, hidden], ids=["entries", "callable"])


def on_grid(f, b):
    """f(GRID) b, by sine transforms."""
    along = scipy.fft.dstn(b.reshape(SIDE, SIDE), 1, norm="ortho")
    return scipy.fft.dstn(f(VALUES) * along, 1, norm="ortho").ravel()


def lollipop(n=600, clique=100):
    """A path whose first nodes are all linked."""
    A = scipy.sparse.diags_array([np.ones(n - 1)] * 2, offsets=[1, -1]).tolil()
    A[:clique, :clique] = 1 - np.eye(clique)
    return A.tocsr()


@each_function
def test_trace_reaches_both_ends(f):
    estimate, truth = trace(GRID, f, rtol=0.05, **NO_FORMING), f(VALUES).sum()
    assert "Lanczos" in estimate.method
    assert abs(estimate.value - truth) <= 1.6 * estimate.error


@each_function
@each_form
def test_products_reach_both_ends(f, form, rng):
    b = rng.standard_normal(SIDE**2)
    product = funm_multiply(form(GRID), f, b, **NO_FORMING)
    assert relative_error(product.x, on_grid(f, b)) <= product.error <= 1.5e-8


def test_diagonal_reaches_the_top():
    f = FUNCTIONS["step at the top"]
    squares = scipy.fft.dst(np.eye(SIDE), 1, norm="ortho") ** 2
    truth = (squares @ f(VALUES) @ squares.T).ravel()
    estimate = diagonal(GRID, f, rtol=0.1, **NO_FORMING)
    assert relative_error(estimate.value, truth) < 0.1
    assert np.mean(np.abs(estimate.value - truth) <= estimate.error) > 0.9


@pytest.mark.parametrize(("centre", "radius"), [(VALUES[7, 13], 1e-5), (4, 1e-9)])
def test_a_narrow_window(centre, radius):
    def window(x):
        return 1.0 * (np.abs(x - centre) < radius)

    truth, cut_short = window(VALUES).sum(), trace(hidden(GRID), window, budget=400)
    assert trace(GRID, window).value == pytest.approx(truth, rel=2e-3)
    assert abs(cut_short.value - truth) <= cut_short.error


@each_form
def test_what_lies_beyond_the_spectrum_counts_for_nothing(form, rng):
    A, b = form(GRID), rng.standard_normal(SIDE**2)
    estimate = trace(A, lambda x: 1.0 * (x > 9), **NO_FORMING)
    assert (estimate.value, estimate.error, estimate.converged) == (0, 0, True)
    assert not funm_multiply(A, lambda x: 1.0 * (x > 9), b).x.any()
    root = funm_multiply(A, np.vectorize(lambda x: math.sqrt(20 - x)), b)  # which raises beyond 20
    assert relative_error(root.x, on_grid(lambda x: np.sqrt(20 - x), b)) < 1.5e-8


@each_form
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("node", [110, 117, 160])
def test_a_faint_part_of_b_that_f_magnifies(form, sign, node):
    A, b = lollipop(), np.eye(600)[node]
    truth = term = b
    for k in range(1, 400):  # all terms are positive, so each entry is accurate
        term = A @ term / k
        truth = truth + term
    product = funm_multiply(form(sign * A), lambda x: np.exp(sign * x), b)
    assert relative_error(product.x, truth) <= product.error <= 1.5e-8


def test_b_is_an_eigenvector_but_for_what_matters():
    values, b = np.append(np.linspace(1, 2, 49), 60), np.zeros(50)
    b[[3, -1]] = 1, 1e-20
    product = funm_multiply(hidden(np.diag(values)), "exp", b)
    assert relative_error(product.x, np.exp(values) * b) <= product.error <= 1.5e-8


def test_a_faint_part_of_b_beside_a_pole(rng):
    values, x = np.append(np.linspace(1, 2, 299), 1e-7), rng.standard_normal(300)
    product = funm_multiply(hidden(np.diag(values)), "inv", values * x, rtol=1e-4)
    assert relative_error(product.x, x) <= product.error <= 1e-4


def test_b_in_the_range_of_a_singular_matrix(rng):
    L, x = gallery.graph_laplacian(gallery.power_law_graph(400)), rng.standard_normal(400)
    assert relative_error(funm_multiply(L, "inv", L @ x).x, x - x.mean()) < 1.5e-8


@pytest.mark.parametrize("top", [10, 25, 60])
def test_rounding_that_f_magnifies_is_reported(top, rng):
    # All entries are exact, so that b has no part at all along the top eigenvector.
    vectors, values = scipy.linalg.hadamard(256) / 16, np.append(np.arange(255) / 256, top)
    along = np.append(rng.integers(-99, 100, 255), 0)
    A, b, truth = vectors * values @ vectors.T, vectors @ along, vectors @ (np.exp(values) * along)
    product = funm_multiply(A, "exp", b, check=False)
    assert np.linalg.norm(product.x - truth) <= product.error * np.linalg.norm(product.x)
    if top == 60:
        with pytest.raises(ConvergenceError, match="Rounding"):
            funm_multiply(A, "exp", b)


def test_bounds_from_the_entries_spare_the_second_start(rng):
    L, b = gallery.graph_laplacian(gallery.power_law_graph(3000)), rng.standard_normal(3000)
    for A, f in [(L, lambda x: np.exp(-x)), (-L, "exp")]:
        product = funm_multiply(A, f, b)
        assert product.products <= product.iterations + 2


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
@pytest.mark.parametrize("least", [1e-3, -0.5])
def test_formed_inverses(dtype, least):
    matrix = gallery.with_eigenvalues(np.append(np.linspace(1, 2, 59), least), dtype=dtype)
    truth = np.linalg.inv(matrix.astype(complex)).diagonal().real
    entries, total = diagonal(matrix, "inv"), trace(matrix, "inv")
    assert (np.abs(entries.value - truth) <= entries.error).all()
    assert abs(total.value - truth.sum()) <= total.error <= 1e-9 * abs(truth.sum())
