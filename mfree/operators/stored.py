"""Matrices whose entries are stored: dense arrays and SciPy's sparse formats."""

from functools import cached_property, reduce
from typing import Any

import numpy as np
import scipy.sparse

from mfree.backends.cpu import blas, skinny, symmetric
from mfree.backends.cpu.space import CpuSpace
from mfree.backends.cpu.sparse import CompressedRows, product_cost
from mfree.core.checks import check_array, check_finite, floating_dtype
from mfree.core.costs import PER_BYTE, matmul_cost
from mfree.operators.base import Operator
from mfree.operators.local import StrongEntries


class Dense(Operator):
    any_layout = True

    def __init__(self, values: Any, name: str = "A") -> None:
        array = check_array(values, name, ndim=[2])
        if not (array.flags.forc and array.flags.aligned):
            array = array.copy()
        super().__init__(CpuSpace(array.shape[0]), CpuSpace(array.shape[1]), array.dtype)
        self.array = array
        self._by_dtype = {array.dtype: array}

    def _in(self, dtype: np.dtype) -> np.ndarray:
        """BLAS does not mix precisions, so the other one takes a copy."""
        if dtype not in self._by_dtype:
            self._by_dtype[dtype] = self.array.astype(dtype)
        return self._by_dtype[dtype]

    def _apply(self, x: np.ndarray, out: np.ndarray) -> None:
        if not skinny.multiply(matrix := self._in(x.dtype), x, out):
            blas.matmul(matrix, x, out)

    def apply_and_dot(self, x: np.ndarray, out: np.ndarray) -> np.ndarray:
        if not symmetric.suits(self.array, x):
            return super().apply_and_dot(x, out)
        symmetric.multiply(self.array, x, out)
        return self.domain.dots(x, out)

    def _apply_adjoint(self, x: np.ndarray, out: np.ndarray) -> None:
        if not skinny.multiply((matrix := self._in(x.dtype)).T, x, out):
            blas.matmul(matrix, x, out, adjoint=True)

    def cost(self, columns: float) -> float:
        return matmul_cost(self.shape[0], self.shape[1], columns, self.dtype.itemsize)

    def column_cost(self) -> float:
        return PER_BYTE * 64 * self.shape[0]  # a cache line for each entry

    def known_diagonal(self) -> np.ndarray:
        return self.array.diagonal()[:, None].copy()

    def known_column_squares(self) -> np.ndarray:
        return self.domain.row_squares(self.array.T)

    def read_columns(self, indices: np.ndarray, out: np.ndarray) -> None:
        out[...] = self.array[:, indices]

    def without_offsets(self, axis: int) -> Operator:
        means = self.array.mean(axis, np.promote_types(self.dtype, np.float64), keepdims=True)
        return Dense(self.array - means.astype(self.dtype))


def _validated(matrix: Any, name: str) -> Any:
    """A CSR or CSC array of floats that may share the user's arrays, so must not be changed."""
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"{name} must be a non-empty 2-D matrix; its shape is {matrix.shape}")
    dtype = floating_dtype(matrix.dtype, name)
    try:
        if matrix.format in ("csr", "csc", "bsr"):
            arrays = matrix.data.astype(dtype, copy=False), matrix.indices, matrix.indptr
            own = getattr(scipy.sparse, f"{matrix.format}_array")(arrays, shape=matrix.shape)
            # The constructor has checked the lengths. Read as unsigned, a negative index is huge.
            minor = own.shape[matrix.format != "csc"] // getattr(own, "blocksize", (1, 1))[1]
            if own.indices.view(f"u{own.indices.itemsize}").max(initial=0) >= minor:
                raise ValueError("an index is out of range")
            if (own.indptr[1:] < own.indptr[:-1]).any():
                raise ValueError("indptr must not decrease")
        else:
            entries = matrix.tocoo()
            arrays = entries.data.astype(dtype, copy=False), (entries.row, entries.col)  # type: ignore[assignment]
            own = scipy.sparse.coo_array(arrays, shape=matrix.shape)
    except ValueError as error:
        raise ValueError(f"{name} is not a valid sparse matrix: {error}") from error
    check_finite(own.data, name)
    return own if own.format == "csc" else own.tocsr()


class Sparse(Operator):
    """Both products run over compressed rows. The transpose is stored once it is first needed."""

    is_sparse = True

    def __init__(self, matrix: Any, name: str = "A") -> None:
        self.matrix = _validated(matrix, name)
        super().__init__(CpuSpace(matrix.shape[0]), CpuSpace(matrix.shape[1]), self.matrix.dtype)
        n, own = self.shape[0], self.matrix
        if n == self.shape[1] == own.nnz:
            steps = np.arange(n + 1)
            self.is_diagonal = (own.indptr == steps).all() and (own.indices == steps[:-1]).all()

    @cached_property
    def _rows(self) -> CompressedRows:
        is_stored = self.matrix.format == "csr"
        return CompressedRows.of(self.matrix) if is_stored else self._adjoint_rows.adjoint()

    @cached_property
    def _adjoint_rows(self) -> CompressedRows:
        if self.matrix.format == "csr":
            return self._rows.adjoint()
        return CompressedRows.of(self.matrix.T.conj(copy=False))

    @cached_property
    def _by_rows(self) -> StrongEntries:
        return StrongEntries(self.matrix.tocsr())

    @cached_property
    def _by_columns(self) -> Any:
        return self.matrix.tocsc()

    def _apply(self, x: np.ndarray, out: np.ndarray) -> None:
        self._rows.multiply(x, out)

    def apply_and_dot(self, x: np.ndarray, out: np.ndarray) -> np.ndarray:
        if x.shape[1] == 1 and x.dtype == self.dtype:
            return np.array([self._rows.multiply_vector(x, out)])
        return super().apply_and_dot(x, out)

    def _apply_adjoint(self, x: np.ndarray, out: np.ndarray) -> None:
        self._adjoint_rows.multiply(x, out)

    def cost(self, columns: float) -> float:
        return product_cost(self.matrix.nnz, self.shape[0], columns, self.dtype.itemsize)

    def column_cost(self) -> float:
        return PER_BYTE * self.dtype.itemsize * self.shape[0]

    def is_surely_hermitian(self) -> bool:
        return (self._rows if self.matrix.format == "csr" else self._adjoint_rows).is_own_adjoint

    def known_diagonal(self) -> np.ndarray:
        return self.matrix.diagonal()[:, None]

    def diagonal_entries(self) -> np.ndarray:
        return self.matrix.diagonal()

    def local(self) -> StrongEntries:
        return self._by_rows

    def _canonical(self) -> Any:
        entries = self.matrix.tocoo(copy=True)
        entries.sum_duplicates()
        return entries

    def known_column_squares(self) -> np.ndarray:
        entries = self._canonical()
        squares = np.abs(entries.data).astype(np.float64) ** 2
        return np.bincount(entries.col, squares, self.shape[1]).astype(np.float64)[:, None]

    def read_columns(self, indices: np.ndarray, out: np.ndarray) -> None:
        out[...] = self._by_columns[:, indices].toarray()

    def _common_indices(self, lengths: np.ndarray) -> np.ndarray:
        """Those that the few shortest compressed lines share."""
        few, starts = min(16, len(lengths)), self.matrix.indptr
        shortest = np.argpartition(lengths, few - 1)[:few]
        return reduce(
            np.intersect1d, (self.matrix.indices[starts[i] : starts[i + 1]] for i in shortest)
        )

    def without_offsets(self, axis: int) -> Operator:
        # A line's mean can dwarf its spread only if it has no zeros, and then centring it is free.
        length, lengths = self.shape[axis], np.diff(self.matrix.indptr)
        is_along = (self.matrix.format == "csr") == (axis == 1)
        if lengths.max() < length if is_along else not self._common_indices(lengths).size:
            return self
        entries = self._canonical()
        lines = entries.coords[1 - axis]
        is_full = np.bincount(lines, minlength=self.shape[1 - axis]) == length
        if not is_full.any():
            return self
        entries.data -= (entries.sum(axis) / length * is_full)[lines]
        return Sparse(entries)
