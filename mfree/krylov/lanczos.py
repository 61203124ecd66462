"""Thick-restarted block Lanczos, on a Hermitian operator or on H(A)."""

from typing import Any

import numpy as np

from mfree.backends.space import Block
from mfree.krylov.basis import Basis
from mfree.krylov.subspace import Order, Ritz, Subspace, bordered, eigenpairs, triplets
from mfree.operators.base import Operator


class Lanczos(Subspace):
    """`size` vectors V of `right` have been multiplied, and the rest are the next block.

    With V₊ all of them, `A V = V₊ · coupling`. The top square of `coupling` is the projected
    matrix, and the rows below it give the residuals.
    """

    _BASIS = Basis

    def __init__(
        self,
        A: Operator,
        start: Block,
        capacity: int,
        rng: np.random.Generator,
        excluded: Block | None = None,
    ) -> None:
        self.A, self.size = A, 0
        self.right = self._BASIS(A.domain, capacity + start.shape[1], start.dtype, rng, excluded)
        self.coupling = np.zeros((0, 0), np.promote_types(start.dtype, np.float64))
        self._recent = 0  # the first vector to which the next block is coupled
        self.inject(start)

    def _extend(self, block: Block, recent: int | None) -> np.ndarray:
        coefficients = self.right.extend(block, recent)
        self.width = self.right.count - self.size
        self.is_complete = not self.width
        return coefficients

    def inject(self, block: Block) -> None:
        self._extend(block, None)
        self.coupling = bordered(self.coupling, np.zeros((self.right.count, 0)))

    def _next_block(self) -> Block:
        newest = self.right.newest
        return newest if newest.shape[1] == self.width else self.right[self.size :]

    def _images(self) -> tuple[Block, int]:
        """The block that extends the basis, and the first vector to which it is not orthogonal."""
        return self.A.times(self._next_block()), self._recent

    def step(self) -> None:
        images = self._images()
        self._recent, self.size = self.size, self.right.count
        self.coupling = bordered(self.coupling, self._extend(*images))

    def _decompose(self, order: Order) -> tuple[np.ndarray, ...]:
        values, vectors = eigenpairs(self.coupling[: self.size].conj().T, order)
        return values, vectors, vectors

    def ritz(self, order: Order) -> Ritz:
        values, right, left = self._decompose(order)
        tail = np.abs(self.coupling[self.size :] @ left)
        return Ritz(values, right, left, np.hypot.reduce(tail, axis=0, initial=0))

    def restart(self, ritz: Ritz, keep: int) -> None:
        tail = self.coupling[self.size :] @ ritz.left[:, :keep]
        self.coupling = np.vstack([np.diag(ritz.values[:keep]), tail])
        self.size, self._recent = keep, 0
        self.right.compress(ritz.right[:, :keep])
        if self.left is not None:
            self.left.compress(ritz.left[:, :keep])


class GolubKahan(Lanczos):
    """Lanczos on H(A) from a start `[0; v]`, which keeps the two halves apart. A must be tall.

    With U the vectors of `left`, `Aᴴ U = V₊ · coupling`, and its top square B has `A V = U Bᴴ`.
    """

    left: Basis
    is_triplets = True

    def __init__(self, A: Operator, start: Block, capacity: int, *arguments: Any) -> None:
        super().__init__(A, start, capacity, *arguments)
        self.left = Basis(A.codomain, capacity, start.dtype, self.right.rng)

    def _images(self) -> tuple[Block, int]:
        self.left.extend(*super()._images())
        return self.A.adjoint_times(self.left.newest), self.size

    def _decompose(self, order: Order) -> tuple[np.ndarray, ...]:
        return triplets(self.coupling[: self.size].conj().T, order)
