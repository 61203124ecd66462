"""A low-rank matrix, given by its factors."""

from typing import Any

import numpy as np

from mfree.core.checks import check_array
from mfree.operators.algebra import Product
from mfree.operators.spectrum import Spectrum
from mfree.operators.stored import Dense

_EPS = float(np.finfo(np.float64).eps)


class LowRank(Product):
    """The matrix `U Vᴴ`, or the positive semidefinite `U Uᴴ`. A 1-D factor is one column."""

    def __init__(self, U: Any, V: Any = None) -> None:
        left = _factor(U, "U")
        right = left if V is None else _factor(V, "V")
        if left.shape[1] != right.shape[1]:
            raise ValueError(f"U has {left.shape[1]} columns, but V has {right.shape[1]}")
        super().__init__(left, right.H)
        self._left, self._right = left, right

    def known_diagonal(self) -> np.ndarray:
        return np.einsum("ij,ij->i", self._left.array, self._right.array.conj())[:, None]

    def known_eigenvalues(self) -> Spectrum:
        double = np.promote_types(self.dtype, np.float64)
        left = self._left.array.astype(double)
        if self._left is self._right:
            roots = np.linalg.svdvals(left)
            return Spectrum(roots**2, 8 * _EPS * roots[0] * roots).padded(len(left))
        basis, mixing = np.linalg.qr(left)
        core = mixing @ (self._right.array.conj().T @ basis)
        return Spectrum.of_matrix(core, _EPS).padded(len(left))

    def known_factor(self) -> np.ndarray | None:
        return self._left.array if self._left is self._right else None

    def column_cost(self) -> float:
        return self._left.cost(64) / 64

    def read_columns(self, indices: np.ndarray, out: np.ndarray) -> None:
        weights = self._right.array[indices].conj().T.astype(out.dtype)
        self.codomain.assign(out, self._left.times(weights))


def _factor(values: Any, name: str) -> Dense:
    array = check_array(values, name, ndim=[1, 2])
    return Dense(array.reshape(len(array), -1), name)
