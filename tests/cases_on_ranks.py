"""Tests that every rank runs at once. `test_mpi.py` starts them under mpiexec."""

import pickle

import numpy as np
import pytest
import scipy.sparse
from backend_cases import SPECTRAL_CASES, check_matrix_functions, check_spectral_case
from helpers import (
    DTYPES,
    SKETCHES,
    assert_close,
    assert_orthonormal,
    dilated,
    draw,
    kernel_matrix,
    residuals,
)
from mpi4py import MPI

import mfree
from mfree import gallery
from mfree.backends.cpu import kernel as cpu_kernel
from mfree.backends.cpu import triangular
from mfree.backends.cpu.space import CpuSpace
from mfree.backends.mpi.split import SplitSpace
from mfree.backends.mpi.team import Team
from mfree.mpi import distribute, own_columns, own_rows

COMM = MPI.COMM_WORLD
IS_LAST = COMM.rank == COMM.size - 1
several_ranks = pytest.mark.skipif(COMM.size == 1, reason="needs two ranks")


def own(n, layout="uneven"):
    """This rank's slice of n rows.

    On three ranks, "uneven" leaves the second empty, and "lopsided" gives none, one and the rest.
    """
    if layout == "lopsided":
        edges = [*range(-1, COMM.size - 1), n]
        return slice(max(edges[COMM.rank], 0), edges[COMM.rank + 1] if COMM.size > 1 else n)
    totals = np.cumsum([0, *([3, 0, 7] if COMM.size == 3 else range(3, 3 + COMM.size))])
    return slice(*(n * totals[COMM.rank : COMM.rank + 2] // totals[-1]).tolist())


def whole(part, axis=0):
    """The parts of all ranks, joined."""
    return np.concatenate(COMM.allgather(part), axis)


def spread(matrix, kind="dense", layout="uneven", **options):
    """A matrix that every rank holds, as a distributed operator."""
    rows = own(len(matrix), layout)
    if kind == "function":
        columns = own(matrix.shape[1], layout)
        return distribute(
            lambda v: matrix[rows] @ whole(v),
            COMM,
            shape=matrix[rows, columns].shape,
            rmatvec=lambda u: matrix[:, columns].conj().T @ whole(u),
            dtype=matrix.dtype if matrix.dtype.char in "fF" else None,
            **options,
        )
    forms = {
        "dense": lambda part: part,
        "sparse": scipy.sparse.csc_array,
        "operator": scipy.sparse.linalg.aslinearoperator,
    }
    return distribute(forms[kind](matrix[rows]), COMM, **options)


def on_last(faulty, clean):
    return faulty if IS_LAST else clean


def assert_same_on_all(*values):
    mine = pickle.dumps([np.asarray(value).tolist() for value in values])
    assert len(set(COMM.allgather(mine))) == 1


KINDS = ["dense", "sparse", "operator", "function"]
N = 120
DEFINITE = gallery.with_eigenvalues(np.geomspace(1, 1e3, N))
DECAYING = gallery.with_eigenvalues(0.7 ** np.arange(N))


@pytest.mark.parametrize("layout", ["uneven", "lopsided"])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_products(rng, kind, dtype, layout):
    for shape in [(23, 23), (31, 9), (4, 30)]:
        matrix = draw(rng, shape, dtype) * (rng.random(shape) < 0.3)
        A = spread(matrix, kind, layout)
        x, y = draw(rng, (shape[1], 3), dtype), draw(rng, shape[0], np.promote_types(dtype, "F"))
        assert (A.shape, A.dtype) == (shape, dtype)
        assert_close(whole(A @ x[own_columns(A)]), matrix @ x)
        assert_close(whole(A.H @ y[own_rows(A)]), matrix.conj().T @ y)
        assert_close(whole(A.toarray()), matrix)
        assert_close(A.diagonal(), matrix.diagonal())


def test_a_wide_block_in_panels_and_a_matrix_of_zeros(rng, monkeypatch):
    monkeypatch.setattr("mfree.operators.split_matrix._WINDOW_ENTRIES", 1)
    for matrix in (draw(rng, (12, 12)), np.zeros((12, 12))):
        A, x = spread(matrix, "sparse"), draw(rng, (12, 19))
        assert_close(whole(A @ x[own(12)]), matrix @ x)
        assert_close(whole(A.H @ x[own(12)]), matrix.T @ x)
    assert (mfree.svd(A, 2).s == 0).all()


def test_algebra(rng):
    matrix = draw(rng, (14, 9))
    A = spread(matrix, "sparse")
    gram = mfree.Gram(A) + 2 * mfree.Identity(9)
    assert_close(whole(gram.toarray()), matrix.T @ matrix + 2 * np.eye(9))
    assert_close(gram.diagonal(), (matrix**2).sum(axis=0) + 2)
    assert_close(whole(mfree.Centered(A).toarray()), matrix - matrix.mean(axis=0))
    assert_close(mfree.svd(mfree.Dilation(A), 4).s, np.linalg.svd(dilated(matrix)).S[:4], 1e4)
    inverse = mfree.Inverse(spread(DEFINITE, "sparse"), rtol=1e-12)
    assert residuals(DEFINITE, whole(inverse @ np.ones(N)[own(N)]), np.ones(N)) < 1e-12
    with pytest.raises(TypeError, match="same kind of vector"):
        A + matrix


def test_draws_do_not_depend_on_the_split():
    n, dtype = 70_000, np.dtype(np.complex64)
    split, single = SplitSpace.of_rows(Team.of(COMM), len(range(n)[own(n)])), CpuSpace(n)
    for signs in (False, True):
        ours = split.random(3, dtype, np.random.default_rng(1), signs=signs)
        theirs = single.random(3, dtype, np.random.default_rng(1), signs=signs)
        assert (whole(ours) == theirs).all()
    weights = np.arange(n)[:, None] % 3.0
    expected = single.sample_rows(weights, 50, np.random.default_rng(2))
    assert (split.sample_rows(weights[own(n)], 50, np.random.default_rng(2)) == expected).all()


@several_ranks
def test_sparse_products_send_only_the_entries_that_are_needed():
    L, traffic = gallery.laplacian((40, 25)), Team.of(COMM).traffic
    A, x = distribute(L[own(1000)], COMM), np.ones(1000)[own(1000)]
    for product in (A.matvec, A.rmatvec):
        before = traffic.bytes_sent
        product(x)
        assert COMM.allreduce(traffic.bytes_sent - before) == 2 * 25 * 8  # one cut, both ways


@pytest.mark.parametrize("layout", ["uneven", "lopsided"])
@pytest.mark.parametrize(("n", "dimension", "dtype"), [(7, 1, "d"), (1300, 5, "d"), (700, 2, "f")])
def test_kernel_products(rng, n, dimension, dtype, layout):
    X, V = draw(rng, (n, dimension), dtype), draw(rng, (n, 5), dtype)
    options = {"kind": "matern52", "lengthscale": 1 + np.arange(dimension), "variance": 2.5}
    K, matrix = mfree.mpi.Kernel(X[own(n, layout)], COMM, **options), kernel_matrix(X, **options)
    assert_close(whole(K @ V[own_rows(K)]), matrix @ V)
    assert_close(whole(K.columns([n - 1, 0, 3])), matrix[:, [n - 1, 0, 3]])


def test_each_kernel_tile_is_formed_once_and_the_ranks_share_them_equally(rng, monkeypatch):
    formed, tiles = [], 20

    def note(workers, jobs, *unused):
        formed.extend((d, a) for j in jobs for a in range(*j[2:]) for d in range(*j[:2]) if d <= a)

    monkeypatch.setattr(cpu_kernel.tiles, "multiply_tiles", note)
    X = rng.random(tiles * cpu_kernel.tiles.TILE)
    mfree.mpi.Kernel(X[own(len(X), "lopsided")], COMM) @ X[own(len(X), "lopsided")]
    counts = COMM.allgather(len(formed))
    assert sum(counts) == tiles * (tiles + 1) // 2
    assert max(counts) <= 1.15 * sum(counts) / COMM.size


@pytest.mark.parametrize("kind", KINDS)
def test_solves(rng, kind):
    A, b, rows = spread(DEFINITE, kind), draw(rng, (N, 2)) * [1e-170, 1e170], own(N)
    for function in (mfree.solve, mfree.pcg, mfree.minres):
        solution = function(A, b[rows], rtol=1e-9)
        undo = [1e170, 1e-170]
        assert residuals(DEFINITE, whole(solution.x) * undo, b * undo).max() < 1e-9
        assert_same_on_all(solution.residual, solution.history, solution.method)
    b, shifts = draw(rng, N, np.complex128), [0.0, 5.0]
    for shift, x in zip(shifts, whole(mfree.solve(A, b[rows], shift=shifts).x, 1), strict=True):
        assert residuals(DEFINITE + shift * np.eye(N), x, b) < 1.5e-8


def test_a_sparse_solve_gets_jacobi_and_takes_a_preconditioner_on_local_rows(rng):
    scales = scipy.sparse.diags_array(np.geomspace(1, 1e3, 400))
    S, b, rows = (scales @ gallery.laplacian((20, 20)) @ scales).tocsr(), rng.random(400), own(400)
    A, expected = distribute(S[rows], COMM), mfree.pcg(S, b, preconditioner="jacobi")
    for choice in ("auto", lambda r: r / S.diagonal()[rows]):
        solution = mfree.solve(A, b[rows], preconditioner=choice)
        assert abs(solution.products - expected.products) <= 2
        assert residuals(S, whole(solution.x), b) < 1.5e-8


def test_a_null_space_and_a_first_guess(rng):
    L, rows = gallery.graph_laplacian(gallery.power_law_graph(200)), own(200)
    b = L @ rng.random(200)
    options = {"nullspace": np.ones(200)[rows], "x0": b[rows]}
    x = whole(mfree.solve(distribute(L[rows], COMM), b[rows], rtol=1e-12, **options).x)
    assert_close(x, np.linalg.lstsq(L.toarray(), b)[0], 1e6)


@pytest.mark.parametrize("shape", [(90, 30), (30, 90)])
@pytest.mark.parametrize("kind", ["sparse", "function"])
def test_least_squares_and_svd(rng, kind, shape):
    matrix, b = draw(rng, shape, np.complex128), draw(rng, shape[0])
    A = spread(matrix, kind)
    x = mfree.lstsq(A, b[own_rows(A)], rtol=1e-13).x
    assert_close(whole(x), np.linalg.lstsq(matrix, b)[0], 1e5)
    result, expected = mfree.svd(A, 4, rtol=1e-11), mfree.svd(matrix, 4, rtol=1e-11)
    assert (abs(result.s - np.linalg.svd(matrix).S[:4]) <= result.value_bounds).all()
    assert_close(whole(result.U), expected.U, 1e6)
    assert_close(whole(result.Vh, 1), expected.Vh, 1e6)
    assert_same_on_all(result.s, result.value_bounds)


@pytest.mark.parametrize("layout", ["uneven", "lopsided"])
@pytest.mark.parametrize("case", SPECTRAL_CASES)
def test_spectra(case, layout):
    def operator(matrix):
        return distribute(matrix[own(matrix.shape[0], layout)], COMM)

    def part(vector):
        return vector[own(len(vector), layout)]

    check_spectral_case(case, operator, part, np.asarray, whole)


@pytest.mark.parametrize("sketch", SKETCHES)
@pytest.mark.parametrize("kind", ["dense", "sparse"])
def test_nystrom_is_the_one_of_a_single_process(kind, sketch):
    A = spread(DECAYING, kind)
    ours, theirs = (mfree.nystrom(B, 12, sketch=sketch).grow(20) for B in (A, DECAYING))
    assert ours.U.shape == (len(range(N)[own(N)]), 20)
    assert_orthonormal(whole(ours.U))
    assert_close(ours.eigenvalues, theirs.eigenvalues, 1e6)
    assert np.linalg.norm(DECAYING - whole(ours.toarray()), 2) <= ours.error < 2 * theirs.error
    assert mfree.pcg(A, np.ones(N)[own(N)], shift=1e-3, preconditioner=ours).iterations < 15


@pytest.mark.parametrize("kind", ["sparse", "function"])
def test_estimates(kind):
    matrix = gallery.with_eigenvalues(np.linspace(2, 3, 400))
    A = spread(matrix, kind)
    for estimate, truth in [
        (mfree.trace(A, rtol=1e-2), np.trace(matrix)),
        (mfree.logdet(A, rtol=1e-2, preconditioner=None), np.linalg.slogdet(matrix)[1]),
        (mfree.logdet(A, shift=1, rtol=1e-8), np.linalg.slogdet(matrix + np.eye(400))[1]),
    ]:
        assert abs(estimate.value - truth) <= max(estimate.error, 1e-10)
        assert_same_on_all(estimate.value, estimate.error)


@pytest.mark.parametrize(
    ("kind", "scale", "dimension", "noise"),
    [("gaussian", 0.3, 2, 0), ("matern32", 0.05, 2, 1), ("matern12", 0.3, 6, 0)],
)
@pytest.mark.usefixtures("unformed")
def test_a_kernel_gets_the_preconditioner_of_a_single_process(rng, kind, scale, dimension, noise):
    n, rows = 2500, own(2500)
    X, y, options = rng.random((n, dimension)), rng.random(n), {"kind": kind, "lengthscale": scale}
    K, single = mfree.mpi.Kernel(X[rows], COMM, **options), mfree.Kernel(X, **options)
    if noise:
        D = scipy.sparse.diags_array(1e-3 * rng.random(n), format="csr")
        K, single = K + distribute(D[rows], COMM), single + D
    ours, theirs = mfree.solve(K, y[rows], shift=1e-3), mfree.solve(single, y, shift=1e-3)
    assert ("Vecchia" in ours.method) == (kind != "gaussian")
    assert ours.method == theirs.method
    assert abs(ours.iterations - theirs.iterations) <= 2
    assert residuals(single + 1e-3 * mfree.Identity(n), whole(ours.x), y) < 1.5e-8
    # With equal preconditioners and equal probes, the estimates differ only by rounding.
    first = mfree.logdet(K, shift=1e-3, preconditioner=ours.preconditioner)
    second = mfree.logdet(single, shift=1e-3, preconditioner=theirs.preconditioner)
    assert first.value == pytest.approx(second.value, rel=1e-7)


def test_a_factor_that_fails_on_one_rank_is_given_up_on_all(rng, monkeypatch):
    X, y = rng.random((2500, 2)), rng.random(2500)
    options = {"kind": "matern32", "lengthscale": 0.05}
    attempts = []
    if IS_LAST:
        monkeypatch.setattr(triangular, "factor_groups", lambda *unused: attempts.append(1) or 1)
    K, rows = mfree.mpi.Kernel(X[own(2500)], COMM, **options), own(2500)
    solution = mfree.solve(K, y[rows], shift=1e-3, maxiter=30, check=False)
    assert COMM.allreduce(len(attempts))
    assert "Vecchia" not in solution.method
    system = mfree.Kernel(X, **options) + 1e-3 * mfree.Identity(2500)
    assert solution.iterations == 30
    assert residuals(system, whole(solution.x), y) == pytest.approx(solution.residual)


@pytest.mark.parametrize("preconditioner", ["auto", None])
def test_the_likelihood_is_that_of_a_single_process(rng, preconditioner):
    X, y, rows = rng.random((500, 2)), rng.random(500), own(500)
    kernel = {"lengthscale": [0.2, 0.3], "variance": 2}
    options = {"noise": 0.5, "preconditioner": preconditioner}
    ours = mfree.gaussian_likelihood(mfree.mpi.Kernel(X[rows], COMM, **kernel), y[rows], **options)
    theirs = mfree.gaussian_likelihood(mfree.Kernel(X, **kernel), y, **options)
    assert ours.value == pytest.approx(theirs.value, abs=max(theirs.error / 10, 1e-8))
    errors = np.hstack(ours.gradient) - np.hstack(theirs.gradient)
    assert (abs(errors) <= np.maximum(np.hstack(theirs.gradient_error) / 10, 1e-8)).all()


def test_matrix_functions():
    def part(array):
        return array[own(array.shape[0])]

    check_matrix_functions(lambda matrix: distribute(part(matrix), COMM), part, whole)


def test_a_callback_on_one_rank_stops_all():
    stop = on_last(lambda state: state.iteration == 3, None)
    assert mfree.pcg(spread(DEFINITE), np.ones(N)[own(N)], callback=stop).iterations == 3


def test_the_least_memory_counts_and_is_for_each_rank():
    A, bytes_per_row = spread(DECAYING), 3 * 40 * 8
    needed = max(COMM.allgather(len(range(N)[own(N)]))) * bytes_per_row
    assert mfree.nystrom(A, 30, memory=1.01 * needed).rank == 30
    with pytest.raises(MemoryError):
        mfree.nystrom(A, 30, memory=on_last(0.99 * needed, None))


def test_results_pickle_but_their_operators_lose_the_communicator():
    solution = mfree.solve(spread(DEFINITE), np.ones(N)[own(N)], preconditioner="jacobi")
    copy = pickle.loads(pickle.dumps(solution))
    assert (copy.x == solution.x).all()
    with pytest.raises(ValueError, match="lost its communicator"):
        copy.preconditioner @ copy.x


def test_a_smaller_communicator():
    half = COMM.Split(COMM.rank % 2)
    rows = slice(N * half.rank // half.size, N * (half.rank + 1) // half.size)
    A = distribute(DEFINITE[rows], half)
    x = mfree.solve(A, np.ones(N)[rows], shift=COMM.rank % 2).x
    matrix = DEFINITE + COMM.rank % 2 * np.eye(N)
    assert residuals(matrix, np.concatenate(half.allgather(x)), np.ones(N)) < 1.5e-8
    half.Free()
    with pytest.raises(ValueError, match="lost its communicator"):
        A @ x


ROWS, B, POINTS = DEFINITE[own(N)], np.ones(N)[own(N)], gallery.points(N)[own(N)]


class Unusual(Exception):
    """Pickle cannot rebuild it from its `args`."""

    def __init__(self, first, second):
        super().__init__(first + second)


def failing(error, after):
    """After that many calls, the last rank returns `error()`, or its result times `error`."""
    calls = []

    def function(v):
        result = ROWS @ whole(v)
        calls.append(v)
        if IS_LAST and len(calls) > after:
            return error() if callable(error) else error * result
        return result

    return distribute(function, COMM, shape=(len(B), len(B)), hermitian=True)


def throw(error):
    raise error


def solved(b=B, **options):
    return mfree.solve(spread(DEFINITE), b, **options)


# fmt: off
FAULTS = [
    (ValueError, "NaN", lambda: distribute(ROWS * on_last(np.nan, 1), COMM)),
    (ValueError, "2-D", lambda: distribute(on_last(B, ROWS), COMM)),
    (TypeError, "numbers", lambda: distribute(ROWS.astype(on_last(str, float)), COMM)),
    (TypeError, "needs shape", lambda: distribute(abs, COMM, shape=on_last(None, (1, 1)))),
    (ValueError, "empty", lambda: distribute(ROWS[:0], COMM)),
    (ValueError, "NaN", lambda: mfree.mpi.Kernel(POINTS * on_last(np.inf, 1), COMM)),
    (ValueError, "positive", lambda: mfree.mpi.Kernel(POINTS, COMM, variance=on_last(-1, 1))),
    (ValueError, "has shape", lambda: spread(DEFINITE) @ on_last(B[1:], B)),
    (ValueError, "has shape", lambda: solved(on_last(B[1:], B))),
    (ValueError, "NaN", lambda: solved(B * on_last(np.nan, 1))),
    (ValueError, "rtol", lambda: solved(rtol=on_last(-1, 1e-3))),
    (TypeError, "callable", lambda: solved(callback=on_last(1, None))),
    (ZeroDivisionError, "zero", lambda: solved(callback=on_last(lambda state: 1 / 0, None))),
    (KeyError, "gone", lambda: solved(preconditioner=on_last(lambda r: {}["gone"], abs))),
    (ValueError, "Hermitian", lambda: mfree.solve(distribute(ROWS * on_last(1j, 1), COMM), B)),
    (mfree.ConvergenceError, "maxiter", lambda: solved(maxiter=2)),
    (ValueError, "returned NaN", lambda: mfree.solve(failing(np.nan, 5), B)),
    (ValueError, "returned shape", lambda: mfree.nystrom(failing(lambda: B[1:], 5), 9)),
    (OSError, "disk", lambda: mfree.svd(failing(lambda: throw(OSError("disk")), 9), 2)),
    (Exception, "ab", lambda: mfree.logdet(failing(lambda: throw(Unusual("a", "b")), 9))),
    (ValueError, "NaN", lambda: mfree.mpi.Kernel(POINTS, COMM, kind=lambda r: 1 / r) @ B),
    (ValueError, "NaN", lambda: mfree.mpi.Kernel(POINTS, COMM, kind=lambda r: 1 / r).columns(0)),
]
DISAGREEMENTS = [
    (ValueError, "number of columns", lambda: distribute(on_last(ROWS[:, 1:], ROWS), COMM)),
    (ValueError, "same columns", lambda: mfree.mpi.Kernel(on_last(B, POINTS), COMM)),
    (ValueError, "lengthscale", lambda: mfree.mpi.Kernel(POINTS, COMM, lengthscale=1 + IS_LAST)),
    (ValueError, "shape of b", lambda: solved(on_last(B[:, None], B))),
    (ValueError, "shift must be the same", lambda: solved(shift=on_last([1, 2], [1, 3]))),
    (ValueError, "x0 must be the same", lambda: solved(x0=on_last(B, None))),
    (ValueError, "rng must be the same", lambda: solved(rng=np.random.default_rng())),
    (ValueError, "must be the same", lambda: mfree.svd(spread(DEFINITE), on_last(2, 3))),
    (ValueError, "the function", lambda: on_last(mfree.minres, mfree.pcg)(spread(DEFINITE), B)),
    (RuntimeError, "out of step", lambda: on_last(*[A := spread(DEFINITE), A @ A]) @ B),
]
# fmt: on


@pytest.mark.parametrize(("error", "message", "call"), FAULTS + DISAGREEMENTS * (COMM.size > 1))
def test_a_fault_on_one_rank_raises_on_all_and_leaves_them_usable(error, message, call):
    with pytest.raises(error, match=message):
        call()
    assert_close(whole(spread(DEFINITE) @ B), DEFINITE.sum(axis=1))
