"""Dealing out a sparse matrix's compressed rows to workers."""

from typing import Any

from mfree.backends.cpu import jit

# Starting a row costs about as much as this many of its entries.
_ROW_OVERHEAD = 4


@jit.helper
def _first_row(starts: Any, worker: int, workers: int) -> int:
    low, high = 0, starts.size - 1
    share = (starts[high] + _ROW_OVERHEAD * high) * worker // workers
    while low < high:
        middle = (low + high) // 2
        if starts[middle] + _ROW_OVERHEAD * middle < share:
            low = middle + 1
        else:
            high = middle
    return low


@jit.inline
def rows_of(starts: Any, worker: int, workers: int) -> tuple[int, int]:
    """A worker's range of rows, for equal shares of the entries."""
    return _first_row(starts, worker, workers), _first_row(starts, worker + 1, workers)
