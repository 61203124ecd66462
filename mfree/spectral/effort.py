"""What a search costs: the block width and the basis that suit an operator, and the bill so far."""

from dataclasses import dataclass

import numpy as np

from mfree.core.costs import PER_CALL
from mfree.core.monitor import Monitor
from mfree.operators.base import Operator

_STEP_OVERHEAD = 80 * PER_CALL
# What is left of all but the product, for one vector that is seldom reorthogonalised.
_SINGLE_SHARE = 0.6


def projection_cost(rows: int, vectors: float | np.ndarray, width: float) -> np.ndarray:
    """Of taking a block's part along a basis, and subtracting it."""
    return np.multiply(rows * (20 + 5.0 * width), vectors)


@dataclass(frozen=True)
class Effort:
    """For an operator M, with a basis of vectors of `rows` entries in all."""

    M: Operator
    rows: int
    memory: float

    def step(self, size: float, width: int) -> float:
        algebra = projection_cost(self.rows, size + 4 * width, width)
        return self.M.cost(width) + float(algebra) + _STEP_OVERHEAD

    def is_expensive(self, k: int) -> bool:
        """Whether products dwarf all else, and a block of them costs as much as its columns."""
        is_serial = self.M.cost(8) > 7 * self.M.cost(1)
        return is_serial and self.M.cost(1) > 2 * float(projection_cost(self.rows, 2 * k + 24, 1))

    def lanczos(self, k: int, width: int) -> float:
        """A guess at a whole run. Wider blocks need more vectors, each of which costs less."""
        vectors = 1.8 * k + (30 + 0.3 * k) * width**0.7
        multiplying, step = self.M.cost(width), self.step(1.7 * k + 4 * width + 10, width)
        share = _SINGLE_SHARE if width == 1 else 1
        return vectors / width * (multiplying + share * (step - multiplying))

    def width(self, k: int) -> int:
        widths = [w for w in (1, 2, 4, 8, 16, 32) if w <= min(k, self.M.shape[1])]
        return 1 if self.is_expensive(k) else min(widths, key=lambda w: self.lanczos(k, w))

    def margin(self, k: int, width: int) -> int:
        """How many vectors the basis holds beyond the k that are wanted."""
        least = max(k, 24, 6 * width)
        # A restart loses a little, so dear products get as large a basis as they outweigh.
        cheap = self.M.cost(width) / 2 / float(projection_cost(self.rows, 1, width))
        affordable = self.memory / (2 * self.rows * self.M.dtype.itemsize)
        roomy = min(cheap, affordable, (self.M.cost(width) / 1000) ** 0.5, 3 * k + 200) - k
        return max(least, int(roomy))

    def spent(self, monitor: Monitor, k: int, width: int, products_each: int) -> float:
        """Roughly, where M takes so many of the monitor's products."""
        multiplying = (self.M.cost(width) + 10 * PER_CALL) / width / products_each
        return monitor.products * multiplying + len(monitor.history) * self.step(3 * k, width) / 2
