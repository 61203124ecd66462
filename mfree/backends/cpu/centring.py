"""Subtracting each column's mean from a block, which is walked in runs of whole rows."""

from typing import Any

import numpy as np

from mfree.backends.cpu import jit
from mfree.backends.cpu.pointers import at
from mfree.backends.cpu.threads import workers_for


@jit.parallel
def _walk(worker: int, workers: int, block: Any, runs: Any, subtracts: bool) -> None:
    """Add the block up in each worker's run, or else subtract that run from it."""
    (rows, columns), length = block.shape, runs.shape[1]
    (first, last), run = jit.share(rows, worker, workers), at(runs[worker], 0)
    for start in range(first * columns, last * columns, length):
        values, count = at(block, start), min(length, last * columns - start)
        if subtracts:
            for j in range(count):
                values[j] -= run[j]
        else:
            for j in range(count):
                run[j] += values[j]


def centre(block: np.ndarray) -> None:
    workers, (rows, columns) = workers_for(block.nbytes), block.shape
    runs = np.zeros((workers, 1 + 128 // columns, columns), np.promote_types(block.dtype, "d"))
    _walk(workers, block, runs.reshape(workers, -1), False)
    runs[:] = runs.sum(axis=(0, 1)) / rows
    _walk(workers, block, runs.reshape(workers, -1), True)
