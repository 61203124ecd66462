"""A circulant that is near a Hermitian Toeplitz matrix, and is inverted by FFT."""

from typing import Any

import numpy as np
import scipy.fft

from mfree.backends.space import Block
from mfree.operators.terms import Terms
from mfree.operators.toeplitz import Circulant


def nearby_eigenvalues(terms: Terms, *, is_averaged: bool) -> np.ndarray | None:
    """Those of a circulant near a sum of Toeplitz terms and a shift, if it is positive definite.

    Strang's keeps the central diagonals, so it is exact but for its corners where they die out.
    T. Chan's averages them. Its eigenvalues are Rayleigh quotients, so it is definite if A is.
    """
    columns: Any = [part.toeplitz_column() for _, part in terms.others]
    if terms.rows is not None or any(column is None for column in columns):
        return None
    column = np.array([scale for scale, _ in terms.others]) @ np.array(columns)
    n, eps = len(column), max(np.finfo(own.dtype).eps for own in columns)
    lags, wrapped = np.arange(n), np.roll(column[::-1], 1).conj()
    kept = 1 - lags / n if is_averaged else (np.sign(n / 2 - lags) + 1) / 2
    values = scipy.fft.fft(kept * column + (1 - kept) * wrapped).real + terms.shift
    return values if values.min() > 100 * eps * values.max() else None


def _with_eigenvalues(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    column = scipy.fft.ifft(values)
    return (column if dtype.kind == "c" else column.real).astype(dtype)


class CirculantInverse(Circulant):
    """Applies the inverse of the circulant with those eigenvalues, plus a shift."""

    description = "a circulant preconditioner"

    def __init__(self, values: np.ndarray, dtype: np.dtype, shift: float) -> None:
        self._values = values + shift
        super().__init__(_with_eigenvalues(1 / self._values, dtype))
        self.hermitian = self.semidefinite = True

    def logdet(self) -> float:
        return float(np.log(self._values).sum())

    def sample(
        self, columns: int, dtype: np.dtype, rng: np.random.Generator, *, signs: bool = False
    ) -> Block:
        root = Circulant(_with_eigenvalues(np.sqrt(self._values), self.dtype))
        return root.times(self.domain.random(columns, dtype, rng, signs=signs))

    def __repr__(self) -> str:
        return "<preconditioner: circulant>"
