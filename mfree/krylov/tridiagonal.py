"""Three-term Lanczos on each column of a block by itself, which needs no basis."""

import numpy as np

from mfree.backends.space import Block
from mfree.operators.base import Operator


def _reciprocal(norms: np.ndarray) -> np.ndarray:
    return 1 / (norms if np.count_nonzero(norms) == len(norms) else np.where(norms, norms, np.inf))


class Tridiagonal:
    """For a Hermitian A. It takes over `start`, whose columns had the norms `lengths`.

    After j steps `alphas` and `betas` have j rows: each column's tridiagonal matrix, and in the
    last row of `betas` its coupling to the next unit vector. A column that has reached an
    invariant subspace goes on with zeros.

    Normalising would take a pass of its own, so vectors are held as a block of moderate size and
    the factors that make its columns unit. `kept` holds the first `capacity` of them in that form.
    Another `stretch` of the blocks changes nothing but their rounding errors.
    """

    def __init__(self, A: Operator, start: Block, capacity: int = 0, stretch: float = 1.0) -> None:
        self.A, self.space, self._capacity = A, A.domain, capacity
        self.alphas: list[np.ndarray] = []
        self.betas: list[np.ndarray] = []
        self.kept: list[tuple[Block, np.ndarray]] = []
        self.lengths = self.space.norms(start)
        self.space.scale(start, stretch * _reciprocal(self.lengths))
        self.current = self._previous = start, np.full(start.shape[1], 1 / stretch)
        self._stretch = stretch
        self._spare: Block | None = None
        self._size = self.lengths  # about ‖T‖, once there is a T
        self._negligible = float(np.finfo(start.dtype).eps) ** 4

    def step(self) -> None:
        space, depth = self.space, len(self.betas)
        (v, factors), (u, earlier) = self.current, self._previous
        image = space.empty(v.shape[1], v.dtype) if self._spare is None else self._spare
        alpha = self.A.apply_and_dot(v, image) * factors**2
        beta = self.betas[-1] if depth else np.zeros_like(alpha)
        size = np.hypot(alpha, beta) / self._stretch if depth else space.norms(image)
        self._size = np.maximum(self._size, size) if depth else size
        unit = _reciprocal(self._size)
        own = unit * factors
        squares = space.recur(image, own, v, -alpha * own, u, -beta * unit * earlier)
        norms = np.sqrt(squares * (squares > self._negligible))
        self.alphas.append(alpha)
        self.betas.append(norms * self._size)
        if depth < self._capacity:
            self.kept.append(self.current)
        self._spare = u if depth > self._capacity else None
        self._previous, self.current = self.current, (image, _reciprocal(norms))
