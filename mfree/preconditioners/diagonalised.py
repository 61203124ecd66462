"""The inverse of a matrix with a fast eigenbasis, and such a matrix near a Toeplitz one."""

from typing import Any

import numpy as np

from mfree.backends.space import Block
from mfree.operators.base import Operator
from mfree.operators.eigenbasis import Eigenbasis
from mfree.operators.terms import Terms
from mfree.operators.toeplitz import CirculantBasis


def nearby_circulant(terms: Terms, is_averaged: bool) -> Eigenbasis | None:
    """For a sum of Hermitian Toeplitz terms and a shift.

    Strang's keeps the central diagonals, so it is exact but for its corners where they die out.
    T. Chan's averages them. Its eigenvalues are Rayleigh quotients, so it is definite if A is.
    """
    columns: Any = [part.toeplitz_column() for _, part in terms.others]
    if terms.rows is not None or any(column is None for column in columns):
        return None
    column = np.array([scale for scale, _ in terms.others]) @ np.array(columns)
    n = len(column)
    lags, wrapped = np.arange(n), np.roll(column[::-1], 1).conj()
    kept = 1 - lags / n if is_averaged else (np.sign(n / 2 - lags) + 1) / 2
    return CirculantBasis(kept * column + (1 - kept) * wrapped).changed(1, terms.shift)


class DiagonalisedInverse(Operator):
    """Applies the inverse of that basis's positive definite matrix, plus a shift."""

    hermitian = semidefinite = True

    def __init__(self, basis: Eigenbasis, dtype: np.dtype, shift: float) -> None:
        self._basis, self._values = basis, basis.spectrum.values + shift
        self._inverse = basis.with_values(1 / self._values, dtype)
        super().__init__(self._inverse.codomain, self._inverse.domain, dtype)
        self.description = f"a {basis.name} preconditioner"

    def _apply(self, x: Block, out: Block) -> None:
        self._inverse.apply(x, out)

    def cost(self, columns: float) -> float:
        return self._inverse.cost(columns)

    def logdet(self) -> float:
        return float(np.log(self._values).sum())

    def sample(
        self, columns: int, dtype: np.dtype, rng: np.random.Generator, *, signs: bool = False
    ) -> Block:
        root = self._basis.with_values(np.sqrt(self._values), self.dtype)
        return root.times(self.domain.random(columns, dtype, rng, signs=signs))

    def __repr__(self) -> str:
        return f"<preconditioner: {self._basis.name}>"
