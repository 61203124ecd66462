"""Products of a basis with a few vectors, which BLAS would spend most of its time packing for.

The few vectors are copied a chunk of rows at a time to a buffer that stays in cache, and the basis
streams past it four vectors at a time.
"""

from typing import Any

import numpy as np

from mfree.backends.cpu import jit
from mfree.backends.cpu.pointers import at
from mfree.backends.cpu.threads import workers_for

_WIDEST = 8
_CHUNK = 512


@jit.inline
def _four(vectors: Any, j: int, top: int) -> tuple[Any, ...]:
    """Pointers to four vectors from row `top` on. The last vector stands in for any beyond it."""
    last, n = len(vectors) - 1, vectors.shape[1]
    return (
        at(vectors, j * n + top),
        at(vectors, min(j + 1, last) * n + top),
        at(vectors, min(j + 2, last) * n + top),
        at(vectors, min(j + 3, last) * n + top),
    )


@jit.parallel
def _inner(worker: int, workers: int, vectors: Any, thin: Any, steps: Any, partial: Any) -> None:
    (first, last), sums = jit.share(vectors.shape[1], worker, workers), partial[worker]
    buffer = np.empty((len(sums), _CHUNK), thin.dtype)
    for top in range(first, last, _CHUNK):
        rows = min(_CHUNK, last - top)
        for c in range(len(sums)):
            line, source = at(buffer, c * _CHUNK), at(thin, top * steps[0] + c * steps[1])
            for i in range(rows):
                line[i] = source[i * steps[0]]
        for j in range(0, len(vectors), 4):
            v0, v1, v2, v3 = _four(vectors, j, top)
            for c in range(len(sums)):
                line = at(buffer, c * _CHUNK)
                s0 = s1 = s2 = s3 = thin.dtype.type(0)
                for i in range(rows):
                    s0 += v0[i] * line[i]
                    s1 += v1[i] * line[i]
                    s2 += v2[i] * line[i]
                    s3 += v3[i] * line[i]
                sums[c, j] += s0
                sums[c, j + 1] += s1
                sums[c, j + 2] += s2
                sums[c, j + 3] += s3


@jit.parallel
def _combine(
    worker: int, workers: int, vectors: Any, weights: Any, thin: Any, steps: Any, adds: bool
) -> None:
    first, last = jit.share(vectors.shape[1], worker, workers)
    buffer = np.empty((len(weights), _CHUNK), thin.dtype)
    for top in range(first, last, _CHUNK):
        rows = min(_CHUNK, last - top)
        buffer[:] = 0
        for j in range(0, len(vectors), 4):
            v0, v1, v2, v3 = _four(vectors, j, top)
            for c in range(len(weights)):
                line, w = at(buffer, c * _CHUNK), at(weights, c * weights.shape[1] + j)
                w0, w1, w2, w3 = w[0], w[1], w[2], w[3]
                for i in range(rows):
                    line[i] += w0 * v0[i] + w1 * v1[i] + w2 * v2[i] + w3 * v3[i]
        for c in range(len(weights)):
            line, target = at(buffer, c * _CHUNK), at(thin, top * steps[0] + c * steps[1])
            for i in range(rows):
                target[i * steps[0]] = line[i] + target[i * steps[0]] if adds else line[i]


def suits(basis: np.ndarray, thin: np.ndarray) -> bool:
    """Complex sums do not vectorise, and NumPy starts a small product sooner."""
    return (
        thin.shape[1] <= _WIDEST
        and basis.size * thin.shape[1] >= 8192
        and basis.flags.f_contiguous
        and thin.flags.forc
        and basis.flags.behaved
        and thin.flags.behaved
        and basis.dtype.kind == thin.dtype.kind == "f"
        and basis.itemsize <= thin.itemsize
    )


def _memory(thin: np.ndarray) -> tuple[np.ndarray, tuple[int, int]]:
    """A block or a basis as flat memory, with its steps down and across."""
    rows, columns = thin.shape
    return thin.ravel("K"), (columns, 1) if thin.flags.c_contiguous else (1, rows)


def _workers(basis: np.ndarray, thin: np.ndarray) -> int:
    return workers_for(basis.nbytes * (2 + thin.shape[1]) / 3)


def inner(basis: np.ndarray, thin: np.ndarray) -> np.ndarray:
    """basisᵀ thin, in float64."""
    workers, count = _workers(basis, thin), basis.shape[1]
    sums = np.zeros((workers, thin.shape[1], count + 3))
    _inner(workers, basis.T, *_memory(thin), sums)
    return (sums[0] if workers == 1 else np.add.reduce(sums))[:, :count].T


def combine(basis: np.ndarray, weights: np.ndarray, thin: np.ndarray, adds: bool) -> None:
    """thin = basis @ weights, or thin += that."""
    padded = np.zeros((thin.shape[1], len(weights) + 3), thin.dtype)
    padded[:, : len(weights)] = weights.T
    _combine(_workers(basis, thin), basis.T, padded, *_memory(thin), adds)
