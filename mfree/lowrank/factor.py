"""The Nyström factor `F`, with `F Fᴴ = C W⁺ Cᴴ`, grown a block of the sketch at a time."""

import numpy as np

from mfree.backends.space import Block
from mfree.core.errors import NotDefiniteError
from mfree.operators.base import Operator


def not_semidefinite(value: float) -> NotDefiniteError:
    return NotDefiniteError(f"A is not positive semidefinite: a curvature of {value:.2g} was met")


class Factor:
    """A partial block Cholesky factor of `A + νI` in the directions of a sketch.

    The shift ν is at rounding level. It keeps each block's core positive definite, and so keeps
    `F Fᴴ` below `A + νI` however nearly dependent the sketch is.
    """

    def __init__(self, A: Operator, dtype: np.dtype, capacity: int) -> None:
        self.A, self.space, self.dtype = A, A.domain, dtype
        self._store = self.space.basis(capacity, dtype)  # pages are only touched as it fills
        self.rank, self.nu = 0, 0.0
        self.squares = np.zeros(0)  # of each column's norm: the trace that it explains
        self._gram = np.zeros((0, 0), np.promote_types(dtype, np.float64))

    @property
    def capacity(self) -> int:
        return self._store.shape[1]

    @property
    def columns(self) -> Block:
        return self._store[:, : self.rank]

    def gram(self) -> np.ndarray:
        """FᴴF. Only the new columns cost anything."""
        if len(self._gram) < self.rank:
            self._gram = self.space.gram(self.columns, self._gram)
        return self._gram

    def level(self, rank: int | None = None) -> float:
        """The size of a typical eigenvalue of the remainder E, now or at an earlier rank.

        A new column's squared norm is ‖Eω‖²/ωᴴEω, which averages ‖E‖_F²/tr E.
        """
        squares = self.squares[: rank or self.rank]
        return float(squares[-max(4, len(squares) // 8) :].mean()) if self.rank else 0.0

    def absorb_products(self, sketch: Block) -> Block:
        """Extend the factor in the directions of a block of nearly orthonormal columns."""
        space, images = self.space, self.A.times(sketch)
        size = self._note_size(images)
        space.update(images, 1, sketch, self.nu)
        if self.rank:
            space.combine(self.columns, space.inner(self.columns, sketch), images, -1, 1)
        return self._absorb(images, space.inner(sketch, images), size)

    def absorb_columns(self, indices: np.ndarray, columns: Block) -> Block:
        """Extend the factor by columns of A, which are overwritten."""
        space, size = self.space, self._note_size(columns)
        space.add_at(columns, indices, self.nu)
        if self.rank:
            space.combine(self.columns, space.rows(self.columns, indices).conj().T, columns, -1, 1)
        return self._absorb(columns, space.rows(columns, indices), size)

    def append(self, basis: Block, lengths: np.ndarray) -> None:
        """Take columns, times these lengths, into the factor. `level` wants them orthonormal."""
        new = self._claim(len(lengths))
        self.space.assign(new, basis)
        self.space.scale(new, lengths)
        self.squares = np.concatenate([self.squares, lengths**2])

    def _note_size(self, images: Block) -> float:
        size = float(np.hypot.reduce(self.space.norms(images)))
        if not np.isfinite(size):
            raise ValueError(f"products with A overflow {self.dtype}; scale A down")
        self.nu = max(self.nu, float(np.finfo(self.dtype).eps) * size)
        return size

    def _claim(self, count: int) -> Block:
        self.rank += count
        return self._store[:, self.rank - count : self.rank]

    def _absorb(self, remainder: Block, core: np.ndarray, size: float) -> Block:
        """Append `remainder · core^(−1/2)`, less the directions that hold nothing but ν."""
        values, vectors = np.linalg.eigh((core + core.conj().T) / 2)
        eps = float(np.finfo(self.dtype).eps)
        if values[0] < -max(self.nu, eps * size) * eps**-0.25:
            raise not_semidefinite(values[0])
        kept = np.flatnonzero(values > max(2 * self.nu, -4 * values[0]))
        new = self._claim(len(kept))
        if len(kept):
            # In triangular form, each column is the next step of a Cholesky factorisation.
            weights = vectors[:, kept] / np.sqrt(values[kept])
            steps = np.linalg.qr((vectors[:, kept] * np.sqrt(values[kept])).conj().T)[0]
            self.space.combine(remainder, weights @ steps, new)
            self.squares = np.concatenate([self.squares, self.space.norms(new) ** 2])
        return new
