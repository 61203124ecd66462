"""Fused loops over row-major blocks.

A block is walked as one flat array, in runs of a whole number of rows. Coefficients are repeated to
a run's length and sums are kept per place in the run, so one column and many vectorise alike, and
the order of additions is fixed.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from mfree.backends.cpu import jit
from mfree.backends.cpu.pointers import at
from mfree.backends.cpu.threads import workers_for

_RUN = 128
_TRANSPOSE_TILE = 32


@jit.inline
def _flat_share(block: Any, worker: int, workers: int) -> tuple[int, int, int]:
    """A worker's flat range of a block, and the length of its runs."""
    rows, columns = block.shape
    first, last = jit.share(rows, worker, workers)
    return first * columns, last * columns, columns * ((_RUN + columns - 1) // columns)


@jit.helper
def _repeated(coefficients: Any, length: int, like: Any) -> Any:
    """One coefficient, or one for each column, repeated to fill a run."""
    run = np.empty(length, like.dtype)
    if coefficients.size == 1:
        for j in range(length):
            run[j] = coefficients[0]
    else:
        for start in range(0, length, coefficients.size):
            for j in range(coefficients.size):
                run[start + j] = coefficients[j]
    return run


@jit.helper
def _fold(run: Any, totals: Any) -> float:
    """Add a run up by columns. Returns the first column's total."""
    if totals.size == 1:
        total = 0.0
        for j in range(run.size):
            total += run[j]
        totals[0] = total
        return total
    for start in range(0, run.size, totals.size):
        for j in range(totals.size):
            totals[j] += run[start + j]
    return totals[0]


def _summing(function: Callable[..., float]) -> Callable[..., np.ndarray]:
    """`jit.parallel` for a loop that adds a sum for each column to `partial[worker]`."""
    loop = jit.parallel(function)

    def run(workers: int, block: np.ndarray, *arguments: Any) -> np.ndarray:
        partial = np.zeros((workers, block.shape[1]))
        first = loop(workers, partial, block, *arguments)
        if workers > 1:
            partial[0] = first if partial.size == workers else np.add.reduce(partial)
        return partial[0]

    return run


@jit.inline
def real_product(x: Any, y: Any) -> float:
    return np.float64(x.real) * y.real + np.float64(x.imag) * y.imag


@_summing
def dots(worker: int, workers: int, partial: Any, x: Any, y: Any) -> float:
    first, last, run = _flat_share(x, worker, workers)
    sums = np.zeros(run)
    for start in range(first, last, run):
        xs, ys = at(x, start), at(y, start)
        for j in range(min(run, last - start)):
            sums[j] += real_product(xs[j], ys[j])
    return _fold(sums, partial[worker])


@jit.parallel
def update(worker: int, workers: int, y: Any, beta: Any, x: Any, alpha: Any) -> None:
    first, last, run = _flat_share(x, worker, workers)
    betas, alphas = _repeated(beta, run, x), _repeated(alpha, run, x)
    for start in range(first, last, run):
        xs, ys = at(x, start), at(y, start)
        for j in range(min(run, last - start)):
            ys[j] = betas[j] * ys[j] + alphas[j] * xs[j]


@jit.parallel
def scale(worker: int, workers: int, y: Any, beta: Any) -> None:
    first, last, run = _flat_share(y, worker, workers)
    betas = _repeated(beta, run, y)
    for start in range(first, last, run):
        ys = at(y, start)
        for j in range(min(run, last - start)):
            ys[j] *= betas[j]


@_summing
def advance(
    worker: int, workers: int, partial: Any, x: Any, r: Any, alpha: Any, p: Any, q: Any
) -> float:
    first, last, run = _flat_share(x, worker, workers)
    alphas, sums = _repeated(alpha, run, x), np.zeros(run)
    for start in range(first, last, run):
        xs, rs, ps, qs = at(x, start), at(r, start), at(p, start), at(q, start)
        for j in range(min(run, last - start)):
            xs[j] += alphas[j] * ps[j]
        for j in range(min(run, last - start)):
            residual = rs[j] - alphas[j] * qs[j]
            rs[j] = residual
            sums[j] += real_product(residual, residual)
    return _fold(sums, partial[worker])


@_summing
def recur(
    worker: int,
    workers: int,
    partial: Any,
    y: Any,
    beta: Any,
    x: Any,
    alpha: Any,
    z: Any,
    gamma: Any,
) -> float:
    first, last, run = _flat_share(y, worker, workers)
    betas, alphas = _repeated(beta, run, y), _repeated(alpha, run, y)
    gammas, sums = _repeated(gamma, run, y), np.zeros(run)
    for start in range(first, last, run):
        xs, ys, zs = at(x, start), at(y, start), at(z, start)
        for j in range(min(run, last - start)):
            ys[j] = betas[j] * ys[j] + alphas[j] * xs[j] + gammas[j] * zs[j]
        for j in range(min(run, last - start)):
            sums[j] += real_product(ys[j], ys[j])
    return _fold(sums, partial[worker])


@_summing
def weigh(worker: int, workers: int, partial: Any, x: Any, weights: Any, out: Any) -> float:
    rows, columns = x.shape
    first, last = jit.share(rows, worker, workers)
    sums = np.zeros(_RUN if columns == 1 else columns)
    if columns == 1:
        for start in range(first, last, _RUN):
            ws, xs, outs = at(weights, start), at(x, start), at(out, start)
            for j in range(min(_RUN, last - start)):
                value = ws[j] * xs[j]
                sums[j] += real_product(xs[j], value)
                outs[j] = value
    else:
        for i in range(first, last):
            weight, xs, outs = at(weights, i)[0], at(x, i * columns), at(out, i * columns)
            for j in range(columns):
                value = weight * xs[j]
                sums[j] += real_product(xs[j], value)
                outs[j] = value
    return _fold(sums, partial[worker])


@jit.parallel
def _poison(worker: int, workers: int, values: Any) -> float:
    first, last = jit.share(values.size, worker, workers)
    part, total = at(values, first), 0.0
    for i in range(last - first):
        total += abs(part[i] - part[i])  # NaN for NaN and for infinity
    return total


def is_finite(array: np.ndarray) -> bool:
    flat = array.ravel("K")
    flat = flat if flat.flags.carray else flat.copy()
    return _poison(workers_for(flat.nbytes), flat.view(flat.real.dtype)) == 0


@jit.parallel
def transpose(worker: int, workers: int, source: Any, out: Any) -> None:
    """out = sourceᵀ, both row-major, by tiles that stay in cache."""
    rows, columns = source.shape
    tile = _TRANSPOSE_TILE
    top, bottom = jit.share(rows, worker, workers) if rows >= columns else (0, rows)
    left, right = jit.share(columns, worker, workers) if rows < columns else (0, columns)
    values, target = at(source, 0), at(out, 0)
    for i0 in range(top, bottom, tile):
        for j0 in range(left, right, tile):
            for j in range(j0, min(j0 + tile, right)):
                for i in range(i0, min(i0 + tile, bottom)):
                    target[j * rows + i] = values[i * columns + j]
