"""All the eigenvalues of a Hermitian operator, where its structure gives them away."""

from typing import NamedTuple

import numpy as np

from mfree.operators.base import Operator
from mfree.operators.terms import Terms


class Spectrum(NamedTuple):
    """Eigenvalues on the host, in any order, and how far rounding may have moved each."""

    values: np.ndarray
    noise: np.ndarray

    @classmethod
    def of_matrix(cls, matrix: np.ndarray, eps: float) -> "Spectrum":
        return cls.normwise(np.linalg.eigvalsh(matrix), eps)

    @classmethod
    def normwise(cls, values: np.ndarray, eps: float) -> "Spectrum":
        """Values whose errors are relative to the largest."""
        return cls(values, np.full(len(values), 4 * eps * np.abs(values).max()))

    @classmethod
    def of_symbol(cls, symbol: np.ndarray, is_squared: bool) -> "Spectrum":
        """From the eigenvalues that an FFT gave: of a Hermitian A, or of AᴴA for a normal one."""
        values, noise = cls.normwise(symbol.ravel(), float(np.finfo(float).eps))
        sizes = np.abs(values)
        return cls(sizes**2, noise * (2 * sizes + noise)) if is_squared else cls(values.real, noise)

    def is_resolved(self, rtol: float) -> bool:
        """LAPACK loses the small eigenvalues of a graded matrix, where Cholesky may not."""
        return bool((self.noise < rtol * np.abs(self.values)).all())

    def padded(self, size: int) -> "Spectrum":
        """With exact zeros up to that size."""
        return Spectrum(*(np.pad(part, (0, size - len(part))) for part in self))

    def scaled(self, scale: float) -> "Spectrum":
        return Spectrum(scale * self.values, abs(scale) * self.noise)

    def shifted(self, shift: float) -> "Spectrum":
        return Spectrum(self.values + shift, self.noise + np.spacing(abs(shift)))

    def kronecker(self, other: "Spectrum") -> "Spectrum":
        noise = np.kron(self.noise, np.abs(other.values) + other.noise)
        noise += np.kron(np.abs(self.values), other.noise)
        return Spectrum(np.kron(self.values, other.values), noise)


def known_spectrum(A: Operator) -> Spectrum | None:
    """Of a diagonal, or of a multiple of a structured operator plus a shift."""
    terms = Terms.of(A)
    if not terms.others:
        rows = np.arange(A.shape[0])
        values = (
            np.zeros(len(rows)) if terms.rows is None else A.domain.rows(terms.rows, rows)[:, 0]
        )
        eps = np.finfo(A.dtype).eps
        return Spectrum(values + terms.shift, eps * (np.abs(values) + abs(terms.shift)))
    (scale, part), *more = terms.others
    own = None if more or terms.rows is not None else part.known_eigenvalues()
    return own and own.scaled(scale).shifted(terms.shift)
