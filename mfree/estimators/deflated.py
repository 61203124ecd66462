"""tr B = tr QᴴBQ + tr (I − QQᴴ) B (I − QQᴴ): the first term exactly, the second by random signs.

Where a few singular values dominate what is left, the images of its probes join Q. The probes that
were spent on it are then forgotten, since Q depends on them.
"""

import math
from typing import Any

import numpy as np

from mfree.backends.space import Block
from mfree.core.monitor import Monitor
from mfree.estimators.formed import FormingIsCheaper, may_form
from mfree.estimators.interval import (
    Interval,
    allowed_truncation,
    goal_for,
    next_batch,
    products_left,
)
from mfree.estimators.sources import Sample, Source
from mfree.krylov.basis import Basis
from mfree.operators.base import Operator

# Of several values, one that is this far below the largest counts as zero.
_NEGLIGIBLE = 1e-6


def deflation_pays(count: int, rank: float, price: float, done: int, wanted: float) -> bool:
    """Deflating by `count` vectors divides the variance by about 1 + 2·count/rank."""
    return price * count + max((wanted + done) / (1 + 2 * count / rank), count) < wanted


class DeflatedProbing:
    """The traces of B plus the constants `offsets`.

    Args:
        A: The operator of B's products.
        rival: The cost of the exact route, in products.
        most: Columns to send through B.
    """

    def __init__(
        self,
        A: Operator,
        source: Source,
        monitor: Monitor,
        rng: np.random.Generator,
        memory: float,
        *,
        rival: float,
        most: float = math.inf,
        offsets: Any = 0.0,
    ) -> None:
        self.A, self.space, self.source, self.monitor, self.rng = A, A.domain, source, monitor, rng
        self.vectors = int(memory / (A.shape[0] * A.dtype.itemsize))  # that fit in memory
        self.basis = Basis(self.space, 0, A.dtype, rng)
        self.magnitude: Any = 0.0
        self._rival, self._columns_left, self._offsets = rival, most, offsets
        self._known, self._known_error = np.zeros(()), np.zeros(())
        self._batches: list[Sample] = []
        self._sampling: Any = 0.0

    def goal(self, value: Any) -> Any:
        """Several offsets share the one estimate, which has to meet the tightest of their goals."""
        floor = np.maximum(self.magnitude, _NEGLIGIBLE * np.max(self.magnitude))
        goals = goal_for(value + self._offsets, floor, self.monitor)
        return goals.min() if np.ndim(self._offsets) else goals

    def room(self) -> float:
        return min(self._columns_left, products_left(self.monitor) // self.source.depth)

    def require_cheaper(self, products: float) -> None:
        """Give way to the exact route if it costs no more than that, and the budget allows it."""
        if products >= self._rival < math.inf and may_form(self.A, self.monitor):
            raise FormingIsCheaper

    def probe(self, count: int) -> Sample:
        space, is_deflated = self.space, self.basis.count > 0
        probes = space.random(count, self.A.dtype, self.rng, signs=True)
        if is_deflated:
            space.project_out(self.basis[:], probes)
            # With their lengths fixed, probes find the identity's part of the rest exactly.
            space.scale(probes, math.sqrt(space.size - self.basis.count) / space.norms(probes))

        def allowed(mean: Any) -> Any:
            self.magnitude = np.maximum(self.magnitude, np.abs(self._known + mean))
            goal = self.goal(self._known + mean)
            return allowed_truncation(goal, np.maximum(goal, self._sampling))

        magnitude = self.magnitude
        sample = self.source.sample(probes, allowed, True)
        self.magnitude = np.maximum(magnitude, sample.magnitude)
        self._batches.append(sample._replace(directions=None))  # type: ignore[arg-type]
        self._columns_left -= count
        return sample

    def interval(self) -> Interval:
        batches = self._batches
        counts = [len(batch.forms) for batch in batches]

        def mean(values: list[Any]) -> Any:
            return np.average(values, axis=0, weights=counts)

        samples = np.concatenate([batch.forms for batch in batches])
        systematic = self._known_error + mean([batch.systematic for batch in batches])
        interval = Interval.of(self._known, samples, systematic)
        if spectra := [batch.spectrum for batch in batches if batch.spectrum]:
            sizes, reaches = np.swapaxes(spectra, 0, 1)
            reach = np.where(reaches.max(axis=0) > 0, reaches.max(axis=0), 1.0)
            size = reach * np.sqrt(mean((sizes / reach) ** 2))
            interval = interval.knowing(size, reach, self.A.dtype)
        return interval

    def deflate(self, directions: Block, goal: Any) -> None:
        old, count = self.basis.count, directions.shape[1]
        self.basis.extend(directions)
        new = self.space.as_block(self.basis[old:], self.A.dtype)
        sample = self.source.sample(new, lambda mean: goal / (20 * count), False)
        self._known = self._known + sample.forms.sum(axis=0)
        self._known_error = self._known_error + count * sample.systematic
        self._batches, self._sampling = [], 0.0
        self._columns_left -= count

    def run(self, count: int, sample: Sample | None = None) -> Interval:
        """Start with a batch of so many probes, or carry on from the one that gave `sample`."""
        monitor, n, widest = self.monitor, self.space.size, max(self.vectors // 8, count)
        earlier = None
        while True:
            sample = sample or self.probe(int(min(count, self.room())) or 1)
            interval, count = self.interval(), len(sample.forms)
            interval.record(monitor)
            goal, room = self.goal(interval.value), self.room()
            if monitor.stopped or room < 1 or interval.is_floored(goal):
                if earlier and len(self._batches) > 1 and interval.is_spoilt_since(earlier):
                    self._batches.pop()
                    return earlier
                return interval
            earlier = interval
            self._sampling, needed = interval.sampling, interval.more_needed(goal)
            wanted, price = min(needed, room), 1 + self.source.image_price
            worst = np.unravel_index(
                np.argmax(interval.sampling / np.maximum(goal, 1e-150)), np.shape(goal)
            )
            rank = np.asarray(sample.ranks)[worst]
            fits = self.basis.count + count <= min(self.vectors // 4, n // 2)
            self.require_cheaper(monitor.products)
            if fits and deflation_pays(count, rank, price, interval.count, wanted):
                self.deflate(sample.directions(worst), goal)
                count = min(max(count, self.basis.count // 2), widest)
            else:
                self.require_cheaper(needed * self.source.depth)
                count = next_batch(needed, interval.count, widest)
            if self.room() < 1 and not self._batches:  # the deflation took more than expected
                return interval
            sample = None

    def describe(self) -> str:
        count = self.basis.count
        deflation = f", after deflating {count} directions" if count else ""
        return f"{sum(len(batch.forms) for batch in self._batches)} random sign probes{deflation}"
