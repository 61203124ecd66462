"""Sparse matrices: a random geometric graph in the cube, with log-normal weights and phases."""

from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.sparse.linalg as sla
from scipy.spatial import KDTree

import mfree
from mfree import compat
from perf.sweep.contest import Contest, agrees, solves, tolerance

_FACTORISED_UP_TO = 20_000


class Graph(NamedTuple):
    adjacency: Any
    laplacian: Any  # made definite
    tall: Any
    b: np.ndarray
    tol: float


@lru_cache(maxsize=1)
def build(n, dtype):
    rng = np.random.default_rng(n)
    points = rng.random((n, 3))
    tree = KDTree(points)
    nearest = tree.query(points[tree.indices], 7, workers=-1)[1][:, 1:]
    near = np.argsort(tree.indices)[nearest].ravel()
    weights = rng.lognormal(0, 0.5, len(near))
    if np.dtype(dtype).kind == "c":
        weights = weights * np.exp(0.3j * rng.standard_normal(len(near)))
    ends = np.repeat(np.arange(n, dtype=np.int32), 6), near.astype(np.int32)
    half = scipy.sparse.csr_array((weights, ends), (n, n))
    W = half + half.conj().T
    L = scipy.sparse.diags_array(abs(W).sum(axis=1) + 0.05) - W
    tall = scipy.sparse.vstack([half, 0.3 * scipy.sparse.eye_array(n)])
    matrices = (M.tocsr().astype(dtype) for M in (W, L, tall))
    return Graph(*matrices, rng.standard_normal(n).astype(dtype), tolerance(dtype))


def _factors(L):
    return sla.splu(L.tocsc(), "MMD_AT_PLUS_A", 0, options={"SymmetricMode": True})


def _solve(function, graph):
    _, L, _, b, tol = graph
    M = scipy.sparse.diags_array(1 / L.diagonal())
    peers = {"cg": lambda: sla.cg(L, b, rtol=tol, M=M)[0]}
    if function is mfree.pcg:
        return Contest(
            lambda: mfree.pcg(L, b, preconditioner=M, rtol=tol).x,
            peers,
            solves(L.dot, b, tol),
            lambda: compat.cg(L, b, rtol=tol, M=M)[0],
        )
    if len(b) <= _FACTORISED_UP_TO:
        peers["splu"] = lambda: _factors(L).solve(b)
    return Contest(
        lambda: mfree.solve(L, b, rtol=tol).x,
        peers,
        solves(L.dot, b, tol),
        lambda: compat.cg(L, b, rtol=tol)[0],
    )


def _minres(graph):
    _, L, _, b, tol = graph
    # SciPy's test is against ‖A‖ ‖x‖, with a norm that grows with the iterations.
    peers = {f"minres at rtol/{d}": partial(sla.minres, L, b, rtol=tol / d) for d in (100, 1000)}
    if b.dtype.kind == "c":  # which SciPy's minres does not take
        peers = {"cg": partial(sla.cg, L, b, rtol=tol)}
    return Contest(
        lambda: (mfree.minres(L, b, rtol=tol).x,),
        peers,
        lambda theirs, ours: solves(L.dot, b, tol)(theirs[0], None),
        lambda: compat.minres(L, b, rtol=tol),
    )


def _inverse(graph):
    _, L, _, b, tol = graph

    def stepped(solve):
        x = b
        for _ in range(20):
            x = solve(x / np.linalg.norm(x))
        return x

    peers = {"splu": lambda: stepped(_factors(L).solve)}
    return Contest(lambda: stepped(mfree.Inverse(L, rtol=tol).matvec), peers, agrees(100 * tol))


def _lstsq(graph):
    A, b, tol = graph.tall, np.tile(graph.b, 2), graph.tol
    # SciPy's test is against a Frobenius norm that grows with the iterations.
    peers = {f.__name__: partial(f, A, b, 0, tol / 10, tol / 10) for f in (sla.lsqr, sla.lsmr)}
    return Contest(
        lambda: (mfree.lstsq(A, b, rtol=tol).x,),
        peers,
        lambda theirs, ours: agrees(1e3 * tol)(theirs[0], ours[0]),
        lambda: compat.lsqr(A, b, 0, tol, tol),
    )


def _svd(graph):
    A, tol = graph.tall, graph.tol

    def by_scipy(**options):
        return np.sort(sla.svds(A, 6, tol=tol**0.5, random_state=0, **options)[1])

    return Contest(
        lambda: mfree.svd(A, 6, rtol=tol).s[::-1],
        {"ARPACK": by_scipy, "PROPACK": partial(by_scipy, solver="propack", maxiter=150)},
        agrees(tol),
        lambda: compat.svds(A, 6, tol=tol)[1],
    )


def _eigh(which, graph):
    A, name = (graph.adjacency, "LA") if which == "largest" else (graph.laplacian, "SA")
    tol = 10 * graph.tol

    def by_primme():
        import primme

        # Its tolerance is relative to ‖A‖, which is about 300 times the smallest values.
        return np.sort(primme.eigsh(A, 4, which=name, tol=tol / (300 if name == "SA" else 1))[0])

    return Contest(
        lambda: mfree.eigh(A, 4, which=which, rtol=tol).w,
        {"ARPACK": lambda: np.sort(sla.eigsh(A, 4, which=name, tol=tol)[0]), "PRIMME": by_primme},
        agrees(tol),
        lambda: compat.eigsh(A, 4, which=name, tol=tol)[0],
    )


def _exponential(graph):
    A, b = -graph.laplacian, graph.b
    return Contest(
        lambda: mfree.funm_multiply(A, "exp", b, rtol=graph.tol).x,
        {"expm_multiply": lambda: sla.expm_multiply(A, b)},
        agrees(10 * graph.tol),
    )


def _logdet(graph):
    L = graph.laplacian
    peers = {"splu": lambda: np.log(_factors(L).U.diagonal().real).sum(dtype=float)}
    return Contest(lambda: mfree.logdet(L).value, peers, agrees(2e-3))


def _inverse_diagonal(graph):
    """To 40%. The peer is told about how many probes that takes."""
    L, n = graph.laplacian, len(graph.b)

    def by_factors():
        rng = np.random.default_rng(0)
        probes = np.eye(n) if n <= 1000 else rng.choice([-1.0, 1.0], (n, 256)) / 256**0.5
        return (probes * _factors(L).solve(probes.astype(L.dtype))).sum(axis=1)

    return Contest(
        lambda: mfree.diagonal(L, "inv", rtol=0.4).value, {"splu": by_factors}, agrees(0.4)
    )


CONTESTS = {
    "solve": partial(_solve, mfree.solve),
    "pcg": partial(_solve, mfree.pcg),
    "minres": _minres,
    "Inverse": _inverse,
    "lstsq": _lstsq,
    "svd": _svd,
    "eigh largest": partial(_eigh, "largest"),
    "eigh smallest": partial(_eigh, "smallest"),
    "funm_multiply": _exponential,
    "logdet": _logdet,
    "diagonal": _inverse_diagonal,
}
_DTYPES = "float32", "float64", "complex128"
SETTINGS = [(name, n, dtype) for n in (200, 20_000) for dtype in _DTYPES for name in CONTESTS]
# The peers of the others take many minutes over a million rows.
SETTINGS += [
    (name, 10**6, "float64")
    for name in ("solve", "minres", "lstsq", "svd", "eigh largest", "funm_multiply")
]
