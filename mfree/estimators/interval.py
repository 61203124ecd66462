"""A 95% interval from independent probes, and how many more it takes to narrow it."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import scipy.special

from mfree.backends.space import Block, Space
from mfree.core.monitor import Monitor
from mfree.core.results import Estimate
from mfree.operators.base import Operator

DEFAULT_RTOL = 1e-3
# The default budget: for an operator itself, and where each probe takes a Krylov run.
DEFAULT_PRODUCTS, DEFAULT_PROBES = 4096, 512
# Above 0.975, to pay for skewed samples and for stopping when their spread happens to be small.
_QUANTILE = 0.985
_WIDEST = 64
_SURE = 12  # probes, whose agreement is no accident
_LONG = 200_000  # vectors, of which two often meet the goal
# The share of the goal that is left to truncation: at least, and where the rest leaves room.
_TRUNCATION, _MOST_TRUNCATION = 0.2, 0.6


def half_width(spread: Any, count: int, freedom: Any = None) -> Any:
    """Of the interval about the mean of `count` samples, whose spread has that much freedom."""
    freedom = count - 1 if freedom is None else freedom
    return scipy.special.stdtrit(freedom, _QUANTILE) * spread / math.sqrt(count)


def _spread(samples: np.ndarray) -> Any:
    unit = np.abs(samples).max(axis=0)
    unit = np.where(unit > 0, unit, 1.0)  # so that no square overflows
    return unit * np.std(samples / unit, axis=0, ddof=1)


@dataclass(frozen=True)
class Interval:
    """About one number, or about each of an array."""

    value: Any
    sampling: Any
    systematic: Any  # truncation and rounding, which more probes do not reduce
    count: int

    @classmethod
    def exact(cls, value: Any, rounding: Any) -> "Interval":
        return cls(value, 0.0, rounding, 0)

    @classmethod
    def of(cls, known: Any, samples: np.ndarray, systematic: Any) -> "Interval":
        """For `known` plus the mean of the samples, which lie along the first axis."""
        count = len(samples)
        sampling = half_width(_spread(samples), count) if count > 1 else math.inf
        return cls(known + samples.mean(axis=0), sampling, systematic, count)

    def knowing(self, size: Any, reach: Any, dtype: np.dtype) -> "Interval":
        """The interval for samples zᴴBz, given what they show of the Hermitian B's spectrum.

        `size` estimates ‖B − mean‖_F, and `reach` is the largest |λ − mean|. That predicts the
        variance far better than a few samples' spread does, unless a few eigenvalues dominate.
        Signs can beat the prediction, on a B that is nearly diagonal.
        """
        if self.count < 2:
            return self
        freedom = self.count * np.maximum(size / np.maximum(reach, 1e-300), 1) ** 2
        spread = size * (1 if dtype.kind == "c" else math.sqrt(2))
        # Few degrees of freedom mean skewed samples, whose own spread tends to run low.
        observed = self.sampling * (1.1 + 4.5 / freedom)
        return replace(self, sampling=np.minimum(observed, half_width(spread, self.count, freedom)))

    @classmethod
    def stack(cls, parts: list["Interval"]) -> "Interval":
        value, sampling, systematic = np.array(
            [(p.value, p.sampling, p.systematic) for p in parts]
        ).T
        return cls(value, sampling, systematic, max(part.count for part in parts))

    def __getitem__(self, index: Any) -> "Interval":
        value, sampling, systematic = np.broadcast_arrays(
            self.value, self.sampling, self.systematic
        )
        return Interval(value[index], sampling[index], systematic[index], self.count)

    @property
    def error(self) -> Any:
        return self.sampling + self.systematic

    @property
    def relative_error(self) -> float:
        size = float(np.max(np.abs(self.value)))
        return float(np.max(self.error)) / size if size else math.inf

    def record(self, monitor: Monitor) -> None:
        """Note it as the outcome of an iteration."""
        if not np.ndim(self.value):
            monitor.trail.append((monitor.products, np.real(self.value), self.error))
        monitor.record(self.relative_error)

    def meets(self, goal: Any) -> bool:
        return bool(np.all(self.error <= goal))

    @property
    def _is_lucky(self) -> bool:
        """Signs are blind to a vector like e₁ − e₂ half the time, so a few probes may agree."""
        if not 0 < self.count < _SURE:
            return False
        nothing = 1e-3 * self.systematic + 1e-6 * np.abs(self.value) + 1e-10
        return bool(np.all(self.sampling <= nothing))

    def is_spoilt_since(self, earlier: "Interval") -> bool:
        """Whether the budget or a callback cut the last batch so short that it only does harm."""
        return bool(np.any(self.systematic > earlier.error))

    def is_floored(self, goal: Any) -> bool:
        """Whether the goal is met, or more probes would be in vain wherever it is not."""
        is_vain = (self.sampling <= self.systematic) & (self.systematic >= goal)
        return bool(np.all(is_vain | (self.error <= goal))) and not self._is_lucky

    def more_needed(self, goal: Any) -> float:
        """How many further probes should bring the error down to the goal, or to its floor."""
        if self._is_lucky:
            return _SURE - self.count
        room = np.where(goal > self.systematic, goal - self.systematic, self.systematic)
        with np.errstate(over="ignore"):
            shrinkage = np.max(self.sampling / np.maximum(room, 1e-300))
        return self.count * (min(float(shrinkage), 1e100) ** 2 - 1)


class RowSums:
    """The mean and the interval for each row of long samples, which are not kept."""

    def __init__(self, space: Space, dtype: np.dtype) -> None:
        self._space, self._dtype, self.count = space, np.promote_types(dtype, np.float64), 0
        self.mean, self._squares = space.zeros(1, self._dtype), space.zeros(1, np.dtype(np.float64))

    def add(self, samples: Block) -> None:
        """Chan's update of the squared deviations, in which nothing cancels."""
        space, new = self._space, samples.shape[1]
        samples = space.copy(samples, self._dtype)
        step = space.combination(samples, np.full((new, 1), 1 / new))
        space.combine(step, np.ones((1, new)), samples, -1, 1)
        space.update(step, 1, self.mean, -1)
        share = new / (self.count + new)
        space.update(self._squares, 1, space.row_squares(samples), 1)
        space.update(self._squares, 1, space.row_squares(step), self.count * share)
        space.update(self.mean, 1, step, share)
        self.count += new

    def error(self) -> Block:
        if self.count < 2:
            return self._space.constant(math.inf, self._squares.dtype)
        error = self._space.map("sqrt", self._squares)
        self._space.scale(error, half_width((self.count - 1) ** -0.5, self.count))
        return error


def has_tolerance(monitor: Monitor) -> bool:
    return monitor.rtol is not None or monitor.atol is not None


def likely_rtol(monitor: Monitor) -> float:
    """The relative goal, as far as it is known before the value is."""
    return monitor.rtol or DEFAULT_RTOL


def products_left(monitor: Monitor) -> float:
    return monitor.budget - monitor.products


def require_products(monitor: Monitor, count: int) -> None:
    if products_left(monitor) < count:
        raise ValueError("budget leaves too few products for a first step")


def allowed_truncation(goal: Any, other_errors: Any) -> Any:
    """It need not be far below a sampling error that is itself much too large."""
    room = 0.99 * np.minimum(goal - other_errors, _MOST_TRUNCATION * goal)
    is_hopeless = np.isfinite(other_errors) & (other_errors > 30 * goal)
    return np.maximum(_TRUNCATION * np.where(is_hopeless, other_errors / 30, goal), room)


def first_batch(A: Operator) -> int:
    """Sixteen probes where columns come cheaper together, and fewer where each costs its share."""
    if A.cost(16) < 2.2 * A.cost(4) and A.cost(1) > 4000 * A.shape[0]:
        return 16
    return 4 if A.shape[0] < _LONG else 2


def next_batch(needed: float, done: int, room: float) -> int:
    """Blocks of a multiple of four columns multiply fastest."""
    return int(min(4 * math.ceil(max(needed, 1) / 4), 8 * done, _WIDEST, room))


def goal_for(value: Any, floor: Any, monitor: Monitor) -> Any:
    """The error to aim at. Without a tolerance, a value below `floor` counts as that large."""
    if has_tolerance(monitor):
        return np.maximum((monitor.rtol or 0) * np.abs(value), monitor.atol or 0)
    return DEFAULT_RTOL * np.maximum(np.abs(value), floor)


def _trail(monitor: Monitor, value: np.ndarray, error: np.ndarray) -> np.ndarray:
    """The intervals that led to this one, with the exact terms that were added to it since."""
    trail = np.array(monitor.trail, float).reshape(-1, 3)
    if value.ndim or not len(trail) or not np.isclose(trail[-1, 2], error, 1e-3, 0):
        return trail[:0]
    trail[:, 1] += value.real - trail[-1, 1]
    return trail


def conclude(
    interval: Interval,
    goal: Any,
    method: str,
    monitor: Monitor,
    kind: type[Estimate] = Estimate,
    **fields: Any,
) -> Any:
    """The estimate. It raises only for a tolerance that the user gave."""
    value = np.asarray(interval.value)
    error = np.broadcast_to(interval.error, value.shape).astype(np.float64)
    own = {"value": value, "error": error}
    fields = {name: array if array.ndim else array.item() for name, array in own.items()} | fields
    fields["trail"] = _trail(monitor, value, error)
    estimate = kind(converged=interval.meets(goal), method=method, **fields, **monitor.report())
    if not has_tolerance(monitor):
        return estimate

    def failure() -> str:
        worst = np.argmax(error - goal)
        is_floored = interval.is_floored(goal) and monitor.products < monitor.budget / 2
        remedy = "Rounding limits it: loosen" if is_floored else "Raise budget, or loosen"
        return (
            f"the error is {error.flat[worst]:.2g} after {monitor.products} products, and the goal "
            f"{np.broadcast_to(goal, error.shape).flat[worst]:.2g}. {remedy} rtol, or give an atol "
            "if the value may be near zero."
        )

    return monitor.conclude(estimate, failure)
