"""Toeplitz and circulant matrices, multiplied by FFT."""

from typing import Any

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

from mfree.backends.cpu.fourier import FourierFilter, fourier_cost
from mfree.backends.cpu.space import CpuSpace
from mfree.core.checks import check_array
from mfree.core.costs import PER_BYTE
from mfree.operators.base import Operator
from mfree.operators.eigenbasis import Eigenbasis
from mfree.operators.spectrum import Spectrum


class Toeplitz(Operator):
    """The matrix with first column `c` and first row `r`, as `scipy.linalg.toeplitz` gives it.

    `r[0]` is ignored. Without `r`, the row is the conjugate of `c`.
    """

    any_layout = True

    def __init__(self, c: Any, r: Any = None) -> None:
        column = check_array(c, "c", ndim=[1])
        row = column.conj() if r is None else check_array(r, "r", ndim=[1])
        m, n = len(column), len(row)
        # Entry (i, j) is _band[n − 1 + i − j].
        self._band = np.concatenate([row[:0:-1], column])
        super().__init__(CpuSpace(m), CpuSpace(n), self._band.dtype)
        self.hermitian = m == n and np.array_equal(self._band, self._band[::-1].conj())
        self._filter = FourierFilter(self._circulant_column())

    def _circulant_column(self) -> np.ndarray:
        """The first column of a circulant of a fast order, with this matrix in its corner."""
        m, n = self.shape
        # Zeros at the ends of the band may wrap onto each other, which shortens a banded FFT.
        offsets = np.flatnonzero(self._band) - (n - 1)
        order = max(m, n, m - offsets.min(initial=0), n + offsets.max(initial=0))
        column = np.zeros(scipy.fft.next_fast_len(int(order), real=self._is_real), self.dtype)
        column[offsets] = self._band[offsets + n - 1]
        return column

    def _apply(self, x: np.ndarray, out: np.ndarray) -> None:
        self.codomain.assign(out, self._filter.convolve(x.T)[:, : len(out)].T)

    def _apply_adjoint(self, x: np.ndarray, out: np.ndarray) -> None:
        self.domain.assign(out, self._filter.convolve(x.T, adjoint=True)[:, : len(out)].T)

    def cost(self, columns: float) -> float:
        return self._filter.cost * columns

    def column_cost(self) -> float:
        return 2 * PER_BYTE * self.dtype.itemsize * self.shape[0]

    def known_diagonal(self) -> np.ndarray:
        return self.domain.constant(self._band[self.shape[1] - 1], self.dtype)

    def toeplitz_column(self) -> np.ndarray:
        return self._band[self.shape[1] - 1 :]

    def read_columns(self, indices: np.ndarray, out: np.ndarray) -> None:
        out.T[...] = sliding_window_view(self._band, len(out))[self.shape[1] - 1 - indices]


class Circulant(Toeplitz):
    """The matrix with first column `c`, as `scipy.linalg.circulant` gives it."""

    def __init__(self, c: Any) -> None:
        column = check_array(c, "c", ndim=[1])
        super().__init__(column, np.roll(column[::-1], 1))

    def eigenbasis(self, *, is_squared: bool) -> Eigenbasis:
        return CirculantBasis(self.toeplitz_column(), is_squared)

    def _circulant_column(self) -> np.ndarray:
        n = self.shape[0]
        # An order with a large prime factor is slower than a smooth one of twice the size.
        return (
            self._band[n - 1 :] if scipy.fft.next_fast_len(n) == n else super()._circulant_column()
        )


class CirculantBasis(Eigenbasis):
    name = "circulant"

    def __init__(self, column: np.ndarray, is_squared: bool = False) -> None:
        self._column, self._is_squared = column, is_squared
        self.setup_cost = self.cost = fourier_cost(len(column))

    def _own_spectrum(self) -> Spectrum:
        symbol = scipy.fft.fft(self._column.astype(np.complex128))
        return Spectrum.of_symbol(symbol, self._is_squared)

    def with_values(self, values: np.ndarray, dtype: np.dtype) -> Operator:
        column = scipy.fft.ifft(values)
        return Circulant((column if dtype.kind == "c" else column.real).astype(dtype))

    def diagonal(self, values: np.ndarray) -> np.ndarray:
        return np.full(len(values), values.mean())
