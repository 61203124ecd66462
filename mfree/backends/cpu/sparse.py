"""Products with a matrix in compressed rows."""

from functools import cached_property
from typing import Any

import numpy as np

from mfree.backends.cpu import jit, slices
from mfree.backends.cpu.pointers import at
from mfree.backends.cpu.rows import rows_of
from mfree.backends.cpu.simd import load, store, width, zero_elements, zero_registers
from mfree.backends.cpu.threads import workers_for
from mfree.backends.cpu.vectors import real_product
from mfree.core.memory import allowance

# Above this many entries a matrix streams from memory, and above an eighth from the last cache.
_OUT_OF_CACHE = 1 << 20
_WINDOW = 1024
# Slicing costs about three products, so a matrix that is hardly used is spared it.
_PRODUCTS_BEFORE_SLICING = 6


@jit.parallel
def _complex_times_vector(worker: int, workers: int, matrix: Any, x: Any, out: Any) -> float:
    """As `slices.times_vector`."""
    bounds, columns, entries = at(matrix[0], 0), at(matrix[1], 0), at(matrix[2], 0)
    first, last = rows_of(matrix[0], worker, workers)
    vector, result, form = at(x, 0), at(out, 0), 0.0
    for row in range(first, last):
        total = zero_elements(x, 1)
        for p in range(np.intp(bounds[row]), np.intp(bounds[row + 1])):
            total += entries[p] * load(total, at(vector, columns[p]))
        store(total, at(result, row))
        if x.size == out.size:
            form += real_product(vector[row], result[row])
    return form


@jit.helper
def _panels(zero: Any, first: int, last: int, parts: Any, x: Any, k: int, out: Any) -> None:
    """Rows of the product, in panels as wide as `zero`. The last may overlap its neighbour."""
    bounds, columns, entries, order, is_ordered = parts
    for turn in range(first, last):
        row = order[turn] if is_ordered and k <= 32 else turn  # wide rows stream best in order
        for panel in range(0, k, width(zero)):
            left = min(panel, k - width(zero))
            total, start, end = zero, np.intp(bounds[row]), np.intp(bounds[row + 1])
            if width(zero) <= width(zero_registers(x, 1)) and end - start >= 32:
                # One register's sum waits on each addition, so a long row takes two sums in turn.
                other = zero
                for p in range(start, end - 1, 2):
                    total += entries[p] * load(zero, at(x, np.intp(columns[p]) * k + left))
                    other += entries[p + 1] * load(zero, at(x, np.intp(columns[p + 1]) * k + left))
                total, start = total + other, end - (end - start) % 2
            for p in range(start, end):
                total += entries[p] * load(zero, at(x, np.intp(columns[p]) * k + left))
            store(total, at(out, row * k + left))


@jit.parallel
def _times_block(worker: int, workers: int, matrix: Any, order: Any, x: Any, out: Any) -> None:
    """In the widest panels that the block fills."""
    (first, last), k = rows_of(matrix[0], worker, workers), x.shape[1]
    parts = at(matrix[0], 0), at(matrix[1], 0), at(matrix[2], 0), at(order, 0), order.size > 0
    rows = first, last, parts, at(x, 0), k, at(out, 0)
    registers = k // width(zero_registers(x, 1))
    if registers >= 8:
        _panels(zero_registers(x, 8), *rows)
    elif registers >= 5:
        _panels(zero_registers(x, 5), *rows)
    elif registers == 4:
        _panels(zero_registers(x, 4), *rows)
    elif registers >= 2:
        _panels(zero_registers(x, 2), *rows)
    elif registers == 1:
        _panels(zero_registers(x, 1), *rows)
    elif k >= 8:
        _panels(zero_elements(x, 8), *rows)
    elif k >= 4:
        _panels(zero_elements(x, 4), *rows)
    else:
        _panels(zero_elements(x, 2), *rows)


def _by_length(starts: np.ndarray) -> np.ndarray:
    """An order for uneven rows, sorted by length within windows; or none, if they need none.

    The end of a short row is a mispredicted branch, unless the last few rows were as long. With
    few rows the processor learns them all, and from memory they stream best in order.
    """
    rows = len(starts) - 1
    if rows < 32 * _WINDOW or starts[-1] > min(32 * rows, _OUT_OF_CACHE):
        return np.empty(0, starts.dtype)
    lengths = np.minimum(np.diff(starts), 64).astype(np.uint8)
    if np.count_nonzero(lengths[1:] != lengths[:-1]) < rows // 2:
        return np.empty(0, starts.dtype)
    order, whole = np.arange(rows, dtype=starts.dtype), rows - rows % _WINDOW
    windows = order[:whole].reshape(-1, _WINDOW)
    windows[:] = windows[:, :1] + np.argsort(lengths[:whole].reshape(windows.shape), kind="stable")
    return order


def product_cost(entries: int, rows: int, columns: float, itemsize: int) -> float:
    return entries * (23 + 0.35 * itemsize * columns) + rows * (70 + 5 * itemsize * columns)


def plain(array: np.ndarray, dtype: Any = None) -> np.ndarray:
    """Contiguous, aligned and writable, since each other variant would compile anew."""
    return np.require(array, dtype, ("C", "A", "W"))


def _narrowed(values: np.ndarray) -> np.ndarray:
    """Large float64 data in float32, where that loses nothing: counts, patterns, stencils."""
    if values.dtype != np.float64 or values.size < _OUT_OF_CACHE // 8:
        return values
    with np.errstate(over="ignore"):
        sample = values[:: values.size // 256]
        if (sample.astype(np.float32) != sample).any():
            return values
        narrow = values.astype(np.float32)
    return narrow if (narrow == values).all() else values


@jit.parallel
def _count_columns(worker: int, workers: int, matrix: Any, counts: Any) -> None:
    starts, indices = matrix[0], at(matrix[1], 0)
    (first, last), own = rows_of(starts, worker, workers), at(counts[worker], 0)
    for p in range(np.intp(starts[first]), np.intp(starts[last])):
        own[indices[p]] += 1


@jit.parallel
def _scatter_rows(
    worker: int, workers: int, matrix: Any, places: Any, rows: Any, values: Any
) -> None:
    """Each worker has places of its own in every column, so rows come out in order."""
    (first, last), own = rows_of(matrix[0], worker, workers), at(places[worker], 0)
    bounds, columns, entries = at(matrix[0], 0), at(matrix[1], 0), at(matrix[2], 0)
    for row in range(first, last):
        for p in range(np.intp(bounds[row]), np.intp(bounds[row + 1])):
            place = np.intp(own[columns[p]])
            at(rows, place)[0], at(values, place)[0] = row, np.conj(entries[p])
            own[columns[p]] = place + 1


@jit.serial
def _mirrors_itself(matrix: Any, cursors: Any) -> bool:
    """In sorted rows, each entry above the diagonal has its image next in line in another row."""
    bounds, columns, entries = at(matrix[0], 0), at(matrix[1], 0), at(matrix[2], 0)
    unmatched = at(cursors, 0)
    for row in range(cursors.size - 1):
        for p in range(np.intp(unmatched[row]), np.intp(bounds[row + 1])):
            column = np.intp(columns[p])
            image = p if column == row else np.intp(unmatched[column])
            if column < row or image == bounds[column + 1] or columns[image] != row:
                return False
            if entries[image] != np.conj(entries[p]):
                return False
            unmatched[column] = image + 1
    return True


def _index_type(size: int) -> np.dtype:
    return np.promote_types(np.min_scalar_type(size - 1), np.uint16)


class CompressedRows:
    """A matrix's rows, in the narrowest types that hold them."""

    def __init__(self, starts: np.ndarray, indices: np.ndarray, values: Any, columns: int) -> None:
        self._arrays = starts, indices, values
        self._size, self._columns = (int(starts[-1]), len(starts) - 1), columns
        self._vector_cost = product_cost(*self._size, 1, 8)
        self._slices, self._products = slices.unsliced(self._arrays, self._window), 0

    @cached_property
    def _window(self) -> int:
        entries, rows = self._size
        # With few rows the processor learns their branches, and long ones have few to miss.
        is_worth_it = rows >= 1024 and 20_000 < entries < slices.LONG * rows
        if not is_worth_it or sum(array.nbytes for array in self._arrays) > allowance(None) / 2:
            return 1
        return _WINDOW if rows >= 32 * _WINDOW else _WINDOW // 4

    @cached_property
    def _order(self) -> np.ndarray:
        return _by_length(self._arrays[0])

    @classmethod
    def of(cls, matrix: Any) -> "CompressedRows":
        """From a validated CSR array."""
        columns, indices = matrix.shape[1], plain(matrix.indices)
        indices = indices.view(f"u{indices.itemsize}").astype(_index_type(columns), copy=False)
        starts = plain(
            matrix.indptr, np.int32 if max(matrix.nnz, *matrix.shape) < 2**31 else np.int64
        )
        return cls(starts, indices, _narrowed(plain(matrix.data)), columns)

    @cached_property
    def is_own_adjoint(self) -> bool:
        """Exactly. Rows that are not sorted may hide it."""
        is_square = self._size[1] == self._columns
        return is_square and _mirrors_itself(self._arrays, self._arrays[0].copy())

    def adjoint(self) -> "CompressedRows":
        if self.is_own_adjoint:
            return self
        (entries, rows), (starts, _, values) = self._size, self._arrays
        workers = max(1, min(workers_for(self._vector_cost), entries // self._columns))
        counts = np.zeros((workers, self._columns), starts.dtype)
        _count_columns(workers, self._arrays, counts)
        ends = np.cumsum(counts.T, dtype=starts.dtype).reshape(-1, workers).T
        moved = np.empty(entries, _index_type(rows)), np.empty(entries, values.dtype)
        _scatter_rows(workers, self._arrays, np.ascontiguousarray(ends - counts), *moved)
        return CompressedRows(np.insert(ends[-1], 0, 0), *moved, rows)

    def multiply_vector(self, x: np.ndarray, out: np.ndarray) -> float:
        """Returns Re(xᴴ out), if the matrix is square."""
        workers = workers_for(self._vector_cost)
        if x.dtype.kind == "c":
            return _complex_times_vector(workers, self._arrays, x, out)
        self._products += 1
        if self._products == _PRODUCTS_BEFORE_SLICING and self._window > 1:
            self._slices = slices.sliced(workers, self._arrays, self._window)
        return slices.times_vector(workers, self._slices, x, out)

    def multiply(self, x: np.ndarray, out: np.ndarray) -> None:
        if x.shape[1] == 1:
            self.multiply_vector(x, out)
        else:
            workers = workers_for(product_cost(*self._size, x.shape[1], x.itemsize))
            _times_block(workers, self._arrays, self._order, x, out)
