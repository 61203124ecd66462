"""Whole solves from the user's own objects, set-up included, judged by their true residuals."""

import contextlib
import time
from functools import cache, partial

import numpy as np
import scipy.fft
import scipy.sparse
import scipy.sparse.linalg as sla

import mfree
from mfree import gallery
from perf import inputs, peers
from perf.harness import Case, Deadline, OutOfTime, Row, best_time

_rng = np.random.default_rng(1)
_ITERATIVE_PEERS = {"GPyTorch": peers.gpytorch_solve, "rlaopt": peers.rlaopt_solve}
_PEER_RANKS = (150, 400, 800)


def _meets(multiply, b, rtol):
    return lambda x: np.linalg.norm(b - multiply(x)) <= 1.5 * rtol * np.linalg.norm(b)


def _ours(call, is_right, **options):
    seconds, solution = best_time(call, **options)
    assert is_right(solution.x)
    method = solution.method.split(", ")[0].removeprefix("CG with ")
    return Row(seconds, note=f"{solution.products} products; {method}")


@cache
def warm_up():
    """Load every compiled loop that a kernel solve can use."""
    for d, kind in [(2, "matern32"), (9, "matern32"), (3, "gaussian")]:
        X = gallery.points(7000, d)
        mfree.solve(mfree.Kernel(X, kind=kind), X[:, 0], shift=1e-3, rtol=1e-6)


def our_kernel_solve(X, y, shift, kernel):
    warm_up()
    is_right = _meets(lambda x: mfree.Kernel(X, **kernel) @ x + shift * x, y, 1e-6)
    row = _ours(
        lambda: mfree.solve(mfree.Kernel(X, **kernel), y, shift=shift, rtol=1e-6),
        is_right,
        warm=False,
    )
    return row, is_right


def kernel_solve(name, kind, shift, data, n=15_000):
    X, y, lengthscale = inputs.table(data, name, n)
    kernel = {"kind": kind, "lengthscale": lengthscale}
    row, is_right = our_kernel_solve(X, y, shift, kernel)
    row.race("Cholesky", lambda: peers.dense_cholesky(X, y, shift, **kernel), is_right, warm=False)
    for peer, solve in _ITERATIVE_PEERS.items():
        rank = _tuned_rank(solve, X, y, shift, kernel)
        limit = min(*row.peers.values(), 7.5 * row.seconds)
        call = partial(solve, X, y, shift, rank, 1e-6, **kernel)
        row.race(peer, call, is_right, warm=False, limit=limit)
    return row


def _tuned_rank(solve, X, y, shift, kernel, n=2500):
    """The fastest preconditioner rank on a sample, or the largest if none converges in time."""
    best, choice = 0.5, _PEER_RANKS[-1]
    for rank in _PEER_RANKS:
        start = time.perf_counter()
        with contextlib.suppress(OutOfTime):
            solve(X[:n], y[:n], shift, rank, 1e-6, Deadline(best), **kernel)
            best, choice = min((best, choice), (time.perf_counter() - start, rank))
    return choice


def _scipy_jacobi(S, b, deadline=None):
    M = scipy.sparse.diags_array(1 / S.diagonal())
    return sla.cg(S, b, rtol=1e-8, M=M, maxiter=10**6, callback=deadline)[0]


def _sparse_problem(data, name):
    S = inputs.matrix(data, name)
    b = S @ _rng.standard_normal(S.shape[0])
    return S, b, _meets(S.dot, b, 1e-8)


def jacobi(name, data):
    S, b, is_right = _sparse_problem(data, name)
    row = _ours(lambda: mfree.pcg(S, b, preconditioner="jacobi", rtol=1e-8), is_right)
    row.race("SciPy", lambda: _scipy_jacobi(S, b), is_right)
    return row


def sparse_solve(name, data):
    import pyamg

    def multigrid(deadline):
        levels = pyamg.smoothed_aggregation_solver(scipy.sparse.csr_matrix(S))
        return sla.cg(S, b, rtol=1e-8, M=levels.aspreconditioner(), callback=deadline)[0]

    S, b, is_right = _sparse_problem(data, name)
    row = _ours(lambda: mfree.solve(S, b, rtol=1e-8), is_right)
    row.race("SciPy", lambda: _scipy_jacobi(S, b), is_right)
    row.race("PyAMG", multigrid, is_right, limit=1.5 * row.peers["SciPy"])
    if "³" not in name:  # a 3-D factor takes many minutes
        row.race("splu", lambda: peers.symmetric_lu(S).solve(b), is_right)
    return row


def easy(n, form, data):
    if form == "dense":
        A = gallery.with_eigenvalues(np.linspace(1, 30, n))
    else:
        A = gallery.laplacian((n // 25, 25)) + 0.3 * scipy.sparse.eye_array(n)
    b = _rng.standard_normal(n)
    is_right = _meets(A.dot, b, 1e-8)
    ours = theirs = A
    if form == "callable":
        ours, theirs = A.dot, sla.LinearOperator(A.shape, A.dot, dtype=float)
    row = _ours(lambda: mfree.solve(ours, b, rtol=1e-8), is_right)
    row.race("SciPy", lambda: sla.cg(theirs, b, rtol=1e-8)[0], is_right)
    return row


def ridge(power, shifts, data, m=6000, n=2000):
    """Ridge regression through callables, with singular values that fall as a power."""
    M, b = _design(power, m, n), _rng.standard_normal(m)
    shifts, g = np.atleast_1d(shifts), M.T @ b

    def is_right(xs):
        misfits = b - np.reshape(xs, (-1, n)) @ M.T
        gradients = misfits @ M - shifts[:, None] * np.reshape(xs, (-1, n))
        return (np.linalg.norm(gradients, axis=1) <= 1.5e-8 * np.linalg.norm(misfits, axis=1)).all()

    def by_cg(deadline):
        x, xs = None, []
        for shift in shifts[::-1]:  # each starts from the last
            gram = sla.LinearOperator((n, n), lambda v, s=shift: M.T @ (M @ v) + s * v, dtype=float)
            x = sla.cg(gram, g, x, rtol=0, atol=1e-8 * np.linalg.norm(b), callback=deadline)[0]
            xs.append(x)
        return np.array(xs[::-1])

    def by_lsqr(deadline):
        operator = sla.LinearOperator(
            M.shape, lambda v: (deadline(), M @ v)[1], M.T.dot, dtype=float
        )
        return np.array([sla.lsqr(operator, b, s**0.5, 1e-9, 1e-9, 0, 10**5)[0] for s in shifts])

    def ours():
        A = mfree.asoperator(M.dot, shape=M.shape, rmatvec=M.T.dot)
        return mfree.lstsq(A, b, shift=shifts, rtol=1e-8)

    row = _ours(ours, is_right)
    limit = row.seconds * (15 if len(shifts) > 1 else 6)
    row.race("cg", by_cg, is_right, warm=False, limit=limit)
    row.race("lsqr", by_lsqr, is_right, warm=False, limit=limit)
    return row


@cache
def _design(power, m, n):
    values = np.arange(1.0, n + 1) ** -power
    rotation = np.linalg.qr(_rng.standard_normal((n, n)))[0]
    return scipy.fft.dct(np.eye(m, n) * values @ rotation, axis=0, norm="ortho")


def kernel_cases(function, settings):
    return [
        Case(
            f"{name}, {kind}, {shift:g}",
            partial(function, name, kind, shift),
            name in inputs.TABLES,
        )
        for name, kind, shift in settings
    ]


GRID = [
    (t, kind, s) for t in inputs.TABLES for kind in ("gaussian", "matern32") for s in (1e-2, 1e-4)
]
UNTUNED = [("clustered 5-D", "matern52", 1e-3), ("uniform 3-D", "matern12", 1e-3)]
_MESHES = ["Laplacian 300²", "Laplacian 80³"]


def _sparse_cases(function):
    return [
        Case(name, partial(function, name), name not in _MESHES) for name in [*inputs.SPD, *_MESHES]
    ]


SUITES = {
    "kernel-solve": (
        kernel_cases(kernel_solve, [("protein", "gaussian", 1e-3), *GRID, *UNTUNED]),
        {"Ratio": ["Cholesky", *_ITERATIVE_PEERS]},
    ),
    "jacobi": (_sparse_cases(jacobi), {"Ratio": ["SciPy"]}),
    "sparse-solve": (
        _sparse_cases(sparse_solve),
        {"To SciPy": ["SciPy"], "To SciPy or PyAMG": ["SciPy", "PyAMG"]},
    ),
    "easy": (
        [
            Case(f"{form}, n = {n:,}", partial(easy, n, form))
            for form, sizes in {
                "sparse": (1000, 20_000, 10**6),
                "callable": (1000, 20_000, 10**6),
                "dense": (1000, 3000),
            }.items()
            for n in sizes
        ],
        {"Ratio": ["SciPy"]},
    ),
    "ridge": (
        [
            Case(f"σⱼ = j^−{power}, shift {s:g}", partial(ridge, power, s))
            for power, s in [(1, 1e-4), (2, 1e-7)]
        ],
        {"Ratio": ["cg", "lsqr"]},
    ),
    "ridge-path": (
        [
            Case(
                f"σⱼ = j^−{power}, 20 shifts from {s:g}",
                partial(ridge, power, np.geomspace(s, 1e4 * s, 20)),
            )
            for power, s in [(1, 1e-4), (2, 1e-7)]
        ],
        {"Ratio": ["cg", "lsqr"]},
    ),
}
