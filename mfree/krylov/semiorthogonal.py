"""Lanczos on one vector that reorthogonalises only when it has to.

A basis that is orthogonal to within √eps gives the projected matrix of its exact
orthonormalisation, to rounding level (Simon). So most steps need the three-term recurrence alone,
and the basis is made orthonormal whenever its vectors are combined.
"""

import math
from typing import Any

import numpy as np
import scipy.linalg

from mfree.backends.space import Block
from mfree.krylov.basis import Basis
from mfree.krylov.lanczos import Lanczos
from mfree.krylov.subspace import Order, Ritz, bordered


class _LooseBasis(Basis):
    """It stands for the Gram–Schmidt orthonormalisation of the vectors that it holds."""

    is_loose = False
    _tight = 0  # so many of the first vectors are orthonormal
    _straightening = np.zeros((0, 0))

    def spare(self) -> Block:
        """The place of the next vector."""
        return self._reserve(1)[:, self.count :]

    def accept(self, vector: Block) -> None:
        """Count the spare place as a vector, of unit length and nearly orthogonal to the rest."""
        self._tight = self._tight if self.is_loose else self.count
        self.is_loose, self.newest, self.count = True, vector, self.count + 1

    def _straightened(self, weights: np.ndarray) -> np.ndarray:
        if len(self._straightening) < self.count:
            root = np.linalg.cholesky(self.space.gram(self[:], np.eye(self._tight)), upper=True)
            self._straightening = scipy.linalg.get_lapack_funcs("trtri", [root])(root)[0]
        return self._straightening[: len(weights), : len(weights)] @ weights

    def combination(self, weights: np.ndarray) -> Block:
        return super().combination(self._straightened(weights) if self.is_loose else weights)

    def compress(self, weights: np.ndarray) -> None:
        if self.is_loose:
            rest = self.count - len(weights)
            weights = self._straightened(bordered(weights, np.eye(self.count, rest, -len(weights))))
        super().compress(weights)
        self.is_loose, self._straightening = False, np.zeros((0, 0))
        self.newest = self[self.count - self.newest.shape[1] :]


class SemiorthogonalLanczos(Lanczos):
    """Orthogonality is lost fastest along the Ritz vectors at the ends of the spectrum, by the
    Lanczos recurrence itself at their values. One scalar recurrence follows that from above.
    """

    _BASIS = _LooseBasis
    right: _LooseBasis

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._eps = float(np.finfo(self.right.newest.dtype).eps)
        self._ends = math.inf, -math.inf  # of the spectrum, likely from outside
        self._losses = 0.0, 0.0  # of the last two vectors

    def inject(self, block: Block) -> None:
        if self.right.is_loose:
            self.right.compress(np.eye(self.size))
        super().inject(block)

    def ritz(self, order: Order) -> Ritz:
        ritz = super().ritz(order)
        low, high = float(ritz.values.min()), float(ritz.values.max())
        self._ends = min(self._ends[0], low), max(self._ends[1], high)
        return ritz

    def restart(self, ritz: Ritz, keep: int) -> None:
        super().restart(ritz, keep)
        self._ends, self._losses = (float(ritz.values.min()), float(ritz.values.max())), (0.0, 0.0)

    def _loss(self, alpha: float, before: float, beta: float) -> float:
        """Of the next vector, given its row of the tridiagonal matrix."""
        low, high = self._ends
        self._ends = low, high = min(low, alpha - before - beta), max(high, alpha + before + beta)
        earlier, last = self._losses
        grown = max(high - alpha, alpha - low) * last - before * earlier
        return max((grown + self._eps * max(high, -low)) / beta, last) if beta > 0 else math.inf

    def step(self) -> None:
        if self.width == 1 and 0 <= self._recent == self.size - 1 and self.right.room:
            return self._step_by_three_terms()
        super().step()
        if self.size == 1:
            reach = float(np.abs(self.coupling).sum())
            self._ends = -reach, reach

    def _step_by_three_terms(self) -> None:
        basis, space, j = self.right, self.A.domain, self.size
        image, previous, current = basis.spare(), basis[j - 1 : j], basis[j:]
        alpha = float(self.A.apply_and_dot(current, image)[0])
        before = float(self.coupling[j, j - 1].real)
        one, own, earlier = np.array([[1.0], [-alpha], [-before]])
        beta = math.sqrt(space.recur(image, one, current, own, previous, earlier)[0])
        self._recent, self.size, loss = j, j + 1, self._loss(alpha, before, beta)
        if loss < self._eps**0.5 / 8:
            space.scale(image, 1 / beta)
            basis.accept(image)
            column = np.zeros((j + 2, 1), self.coupling.dtype)
            column[-1], self._losses = beta, (self._losses[1], loss)
        else:
            column = self._extend(space.copy(image), j + 1)
            # The vector after it would inherit the present one's loss, so it goes the same way.
            self._losses = 0.0, math.inf if 0 < self._losses[1] < math.inf else 0.0
        column[j - 1, 0] += before
        column[j, 0] += alpha
        self.coupling = bordered(self.coupling, column)
