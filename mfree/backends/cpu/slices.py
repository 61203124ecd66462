"""A real sparse matrix times one vector, from its rows or from a copy of them in slices.

A short row spends its time on the branch that ends it. So the rows of each *window* are sorted by
length, and every four are interleaved as one *slice*, padded with zeros. Long and empty rows stay
where they are. A row is added up in the same order either way, so slicing changes no bits.
"""

from typing import Any, TypeAlias

import numpy as np

from mfree.backends.cpu import jit
from mfree.backends.cpu.pointers import at
from mfree.backends.cpu.rows import rows_of
from mfree.backends.cpu.simd import gather, lane_sum, load, scatter, zero_doubles

LONG = 160
_HEIGHT = 4

# The matrix's starts, columns and values; the window; each window's rows from its top, the sliced
# ones first; and the slices' starts, columns and values. Numba takes in a flat tuple fastest.
Slices: TypeAlias = tuple[Any, ...]


@jit.inline
def _length(bounds: Any, row: int) -> int:
    """Of a row in its slice; 0 if it is in none."""
    length = bounds[row + 1] - bounds[row]
    return length if length < LONG else 0


@jit.inline
def _windows_of(starts: Any, window: int, worker: int, workers: int) -> tuple[int, int]:
    """A worker's range of rows, rounded to whole windows."""
    (first, last), rows = rows_of(starts, worker, workers), starts.size - 1
    first, last = (first + window // 2) // window, (last + window // 2) // window
    return min(first * window, rows), rows if worker == workers - 1 else min(last * window, rows)


@jit.parallel
def _sort(worker: int, workers: int, starts: Any, window: int, order: Any, sizes: Any) -> None:
    """Order each window by counting, and find each slice's size. The last row repeats as filler."""
    (first, last), bounds = _windows_of(starts, window, worker, workers), at(starts, 0)
    places = np.empty(LONG + 1, np.intp)
    for top in range(first, last, window):
        count = min(window, order.size - top)
        for length in range(LONG + 1):
            places[length] = 0
        for i in range(count):
            places[_length(bounds, min(top + i, last - 1)) or LONG] += 1
        for length in range(LONG):
            places[length + 1] += places[length]
        for i in range(count - 1, -1, -1):
            row = min(top + i, last - 1)
            length = _length(bounds, row)
            places[length or LONG] -= 1
            place = top + places[length or LONG]
            order[place] = row - top
            sizes[place // _HEIGHT] = max(sizes[place // _HEIGHT], _HEIGHT * length)


@jit.parallel
def _interleave(worker: int, workers: int, slices: Slices) -> None:
    bounds, columns, values = at(slices[0], 0), at(slices[1], 0), at(slices[2], 0)
    window, order, starts, sliced_columns, sliced_values = slices[3:]
    first, last = _windows_of(slices[0], window, worker, workers)
    for top in range(first, last, window):
        for place in range(top, min(top + window, order.size)):
            row, edges = top + np.intp(order[place]), at(starts, place // _HEIGHT)
            start, length, own = np.intp(bounds[row]), _length(bounds, row), place % _HEIGHT
            to_columns, to_values = at(sliced_columns, edges[0]), at(sliced_values, edges[0])
            # Padding repeats a column of the row, so that a NaN elsewhere does not reach it.
            padding = columns[start if length else 0]
            for j in range((edges[1] - edges[0]) // _HEIGHT):
                to_columns[_HEIGHT * j + own] = columns[start + j] if j < length else padding
                to_values[_HEIGHT * j + own] = values[start + j] if j < length else 0


@jit.inline
def _row_product(bounds: Any, columns: Any, values: Any, x: Any) -> float:
    start, end, total = np.intp(bounds[0]), np.intp(bounds[1]), zero_doubles(1)
    if end - start >= LONG:
        sums = zero_doubles(8)
        while start + 8 <= end:
            sums += load(sums, at(values, start)) * gather(sums, x, at(columns, start))
            start += 8
        total += lane_sum(sums)
    for p in range(start, end):
        total += load(total, at(values, p)) * gather(total, x, at(columns, p))
    return lane_sum(total)


@jit.inline
def _write_slices(count: int, order: Any, edges: Any, entries: Any, x: Any, out: Any) -> None:
    columns, values = entries
    for s in range(count):
        sums = zero_doubles(_HEIGHT)
        for p in range(edges[s], edges[s + 1], _HEIGHT):
            sums += load(sums, at(values, p)) * gather(sums, x, at(columns, p))
        scatter(sums, out, at(order, _HEIGHT * s))


@jit.parallel
def times_vector(worker: int, workers: int, slices: Slices, x: Any, out: Any) -> float:
    """Also returns xᵀ out for a square matrix, which costs next to nothing here."""
    bounds, columns, values = at(slices[0], 0), at(slices[1], 0), at(slices[2], 0)
    window, order, edges = slices[3], at(slices[4], 0), at(slices[5], 0)
    entries, is_sliced = (at(slices[6], 0), at(slices[7], 0)), slices[5].size > 0
    first, last = _windows_of(slices[0], window, worker, workers)
    step, vector, form = window if window > 1 else max(last - first, 1), at(x, 0), 0.0
    for top in range(first, last, step):
        count, result, own = min(step, last - top), at(out, top), at(bounds, top)
        if is_sliced:
            rows, used = at(order, top), (count + _HEIGHT - 1) // _HEIGHT
            _write_slices(used, rows, at(edges, top // _HEIGHT), entries, vector, result)
            for place in range(used * _HEIGHT - 1, -1, -1):
                row = np.intp(rows[place])
                if _length(own, row):
                    break
                result[row] = _row_product(at(own, row), columns, values, vector)
        else:
            for i in range(count):
                result[i] = _row_product(at(own, i), columns, values, vector)
        if x.size == out.size:
            for i in range(count):
                form += np.float64(vector[top + i]) * result[i]
    return form


def unsliced(matrix: Any, window: int) -> Slices:
    """A window of one row is for a matrix that will never be sliced."""
    return *matrix, window, np.empty(0, np.uint16), np.empty(0, np.intp), *matrix[1:]


def sliced(workers: int, matrix: Any, window: int) -> Slices:
    starts, columns, values = matrix
    count = -(-(len(starts) - 1) // _HEIGHT)
    order, edges = np.empty(_HEIGHT * count, np.uint16), np.zeros(count + 1, np.intp)
    _sort(workers, starts, window, order, edges[1:])
    size = np.cumsum(edges, out=edges)[-1]
    entries = np.empty(size, columns.dtype), np.empty(size, values.dtype)
    slices = *matrix, window, order, edges, *entries
    _interleave(workers, slices)
    return slices
