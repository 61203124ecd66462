"""Products of a basis with a few vectors, which BLAS would spend most of its time packing for.

The few vectors are copied a chunk of rows at a time to a buffer that stays in cache, and the basis
streams past it four vectors at a time.
"""

from typing import Any

import numpy as np

from mfree.backends.cpu import jit
from mfree.backends.cpu.pointers import at
from mfree.backends.cpu.simd import lane_sum, zero_elements
from mfree.backends.cpu.threads import workers_for

WIDEST = 16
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


@jit.inline
def _add_dots(four: Any, line: Any, rows: int, sums: Any) -> None:
    v0, v1, v2, v3 = four
    s0 = s1 = s2 = s3 = lane_sum(zero_elements(line, 1))
    for i in range(rows):
        x = line[i]
        s0, s1, s2, s3 = s0 + v0[i] * x, s1 + v1[i] * x, s2 + v2[i] * x, s3 + v3[i] * x
    sums[0], sums[1], sums[2], sums[3] = sums[0] + s0, sums[1] + s1, sums[2] + s2, sums[3] + s3


@jit.inline
def _add_two_dots(four: Any, lines: Any, rows: int, sums: Any, step: int) -> None:
    (v0, v1, v2, v3), more = four, at(sums, step)
    s0 = s1 = s2 = s3 = t0 = t1 = t2 = t3 = lane_sum(zero_elements(lines, 1))
    for i in range(rows):
        x, y = lines[i], lines[_CHUNK + i]
        s0, s1, s2, s3 = s0 + v0[i] * x, s1 + v1[i] * x, s2 + v2[i] * x, s3 + v3[i] * x
        t0, t1, t2, t3 = t0 + v0[i] * y, t1 + v1[i] * y, t2 + v2[i] * y, t3 + v3[i] * y
    sums[0], sums[1], sums[2], sums[3] = sums[0] + s0, sums[1] + s1, sums[2] + s2, sums[3] + s3
    more[0], more[1], more[2], more[3] = more[0] + t0, more[1] + t1, more[2] + t2, more[3] + t3


@jit.parallel
def _inner(worker: int, workers: int, vectors: Any, thin: Any, steps: Any, partial: Any) -> None:
    (first, last), sums = jit.share(vectors.shape[1], worker, workers), partial[worker]
    buffer, width = np.empty((len(sums), _CHUNK), thin.dtype), sums.shape[1]
    for top in range(first, last, _CHUNK):
        rows = min(_CHUNK, last - top)
        for c in range(len(sums)):
            line, source = at(buffer, c * _CHUNK), at(thin, top * steps[0] + c * steps[1])
            for i in range(rows):
                line[i] = source[i * steps[0]]
        for j in range(0, len(vectors), 4):
            four = _four(vectors, j, top)
            for c in range(0, len(sums) - 1, 2):
                _add_two_dots(four, at(buffer, c * _CHUNK), rows, at(sums, c * width + j), width)
            if len(sums) % 2:
                c = len(sums) - 1
                _add_dots(four, at(buffer, c * _CHUNK), rows, at(sums, c * width + j))


@jit.inline
def _add_combination(four: Any, w: Any, rows: int, line: Any) -> None:
    (v0, v1, v2, v3), w0, w1, w2, w3 = four, w[0], w[1], w[2], w[3]
    for i in range(rows):
        line[i] += w0 * v0[i] + w1 * v1[i] + w2 * v2[i] + w3 * v3[i]


@jit.inline
def _add_two_combinations(four: Any, w: Any, step: int, rows: int, lines: Any) -> None:
    (v0, v1, v2, v3), w0, w1, w2, w3 = four, w[0], w[1], w[2], w[3]
    u0, u1, u2, u3 = w[step], w[step + 1], w[step + 2], w[step + 3]
    for i in range(rows):
        a, b, c, d = v0[i], v1[i], v2[i], v3[i]
        lines[i] += w0 * a + w1 * b + w2 * c + w3 * d
        lines[_CHUNK + i] += u0 * a + u1 * b + u2 * c + u3 * d


@jit.parallel
def _combine(
    worker: int, workers: int, vectors: Any, weights: Any, thin: Any, steps: Any, adds: bool
) -> None:
    first, last = jit.share(vectors.shape[1], worker, workers)
    buffer, width = np.empty((len(weights), _CHUNK), thin.dtype), weights.shape[1]
    for top in range(first, last, _CHUNK):
        rows = min(_CHUNK, last - top)
        buffer[:] = 0
        for j in range(0, len(vectors), 4):
            four = _four(vectors, j, top)
            for c in range(0, len(weights) - 1, 2):
                own = at(weights, c * width + j)
                _add_two_combinations(four, own, width, rows, at(buffer, c * _CHUNK))
            if len(weights) % 2:
                c = len(weights) - 1
                _add_combination(four, at(weights, c * width + j), rows, at(buffer, c * _CHUNK))
        for c in range(len(weights)):
            line, target = at(buffer, c * _CHUNK), at(thin, top * steps[0] + c * steps[1])
            for i in range(rows):
                target[i * steps[0]] = line[i] + target[i * steps[0]] if adds else line[i]


def suits(basis: np.ndarray, thin: np.ndarray) -> bool:
    """Complex sums do not vectorise, and NumPy starts a small product sooner."""
    return (
        thin.shape[1] <= WIDEST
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


def multiply(matrix: np.ndarray, x: np.ndarray, out: np.ndarray) -> bool:
    """out = matrix @ x, for either order. Returns False, with nothing done, if BLAS is faster."""
    is_by_rows = matrix.flags.c_contiguous
    basis, thin = (matrix.T, x) if is_by_rows else (matrix, out)
    if x.shape[1] == 1 or not suits(basis, thin) or len(basis) < 256 * _workers(basis, thin):
        return False
    if is_by_rows:
        out[...] = inner(basis, x)
    else:
        combine(basis, x, out, False)
    return True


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
