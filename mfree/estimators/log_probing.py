"""log det A = log det P + tr log(P⁻¹A), with the second term from probes of covariance P."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from mfree.backends.space import Block
from mfree.core.costs import PER_CALL
from mfree.estimators.coarse import Coarse
from mfree.estimators.definiteness import cancelled_by_shift
from mfree.estimators.formed import FormingIsCheaper, may_form
from mfree.estimators.interval import (
    DEFAULT_PROBES,
    Interval,
    allowed_truncation,
    goal_for,
    next_batch,
    products_left,
    require_products,
)
from mfree.estimators.quadrature import LogQuadrature, singular
from mfree.operators.base import Operator
from mfree.operators.preconditioner import Preconditioner
from mfree.operators.probes import norm_estimate
from mfree.preconditioners.jacobi import Jacobi
from mfree.preconditioners.plan import AutomaticPlan, Job, Outlook, Pace, Plan

# What is kept of each probe, for one eigenvalue.
_RECORD = np.dtype([(name, float) for name in ("value", "variance", "reach", "excess", "rounding")])
_BATCHES_BEFORE_RETHINKING = 3


def logdet_floor(n: int) -> float:
    """Near zero, 0.1% means 1e-5 on the logarithm of each eigenvalue."""
    return n / 100


def step_cost(job: Job) -> float:
    """Of one step of a batch of probes, with its quadrature."""
    return job.iteration_cost() + 100 * PER_CALL


def require_measurable(plan: Plan, caller: str) -> None:
    if plan.preconditioner is not None and not isinstance(plan.preconditioner, Preconditioner):
        raise TypeError(
            f"{caller} needs the determinant of its preconditioner, so it takes only mfree's own: "
            'a Nystrom, a result\'s .preconditioner, "jacobi", "auto" or None'
        )


class LogProbing:
    """Adds batches of probes until the goal or the budget is met. `job.columns` is the first.

    Args:
        A: The whole operator, with its products counted.
        least: A lower bound on its eigenvalues.
        rival: The cost of the exact route.
        is_tailored: Whether the plan's preconditioners are built from A itself.
        offset: A term that is added to the result.
    """

    default_probes = DEFAULT_PROBES

    def __init__(
        self,
        A: Operator,
        job: Job,
        plan: Plan,
        least: float,
        rng: np.random.Generator,
        *,
        rival: float,
        is_tailored: bool,
        offset: float = 0,
    ) -> None:
        require_measurable(plan, job.monitor.name)
        self.A, self.job, self.plan, self.monitor = A, job, plan, job.monitor
        self._n, self._eps = A.shape[0], float(np.finfo(job.dtype).eps)
        self._rival, self._rng, self._is_tailored, self._offset = rival, rng, is_tailored, offset
        self._least, self._is_definite = max(least, 0), least > 0
        cancelled = cancelled_by_shift(job.A)
        typical = norm_estimate(A, 1) if cancelled else 0.0
        self._magnification = 1 + (cancelled / typical if typical else 0)
        self._records, self.depth = np.zeros(0, _RECORD), 0

    # What a subclass may change, to have further columns solved beside the probes

    def goal(self, value: float) -> float:
        return goal_for(value, logdet_floor(self._n), self.monitor)

    def _tolerable_disturbance(self) -> float:
        share = self.goal(self._known) / 16
        return min(share, math.sqrt(share))

    def _riders(self) -> int:
        """How many columns `_start` puts after the probes."""
        return 0

    def _start(self, probes: Block) -> LogQuadrature:
        return LogQuadrature(self._multiplier, probes, self.plan.preconditioner)

    def _look(self, quadrature: LogQuadrature) -> float:
        """How many times too large the squared residuals are for any other purpose."""
        return 0.0

    def _finish(self, quadrature: LogQuadrature) -> None:
        """Called with each batch that counts."""

    # The work

    def _take_up_preconditioner(self) -> None:
        preconditioner = self.plan.preconditioner
        self._known = self._offset + (0.0 if preconditioner is None else preconditioner.logdet())
        self._multiplier, self._disturbance = self.A, 0.0
        if self.plan.tolerates_float32 and self._least and self.A.column_cost() < math.inf:
            coarse = Coarse(self.A, self._least)
            if coarse.disturbance <= self._tolerable_disturbance():
                self._multiplier, self._disturbance = coarse, coarse.disturbance

    def _lowest(self, quadrature: LogQuadrature) -> Any:
        """What lies below the preconditioned spectrum."""
        preconditioner = self.plan.preconditioner
        if preconditioner is None:
            return self._least
        if not (self._is_tailored and self._least):
            return 0.0
        if isinstance(preconditioner, Jacobi):
            return self._least / self.A.domain.extremes(self.job.A.known_diagonal())[1]
        if isinstance(rest := getattr(preconditioner, "rest", None), float):
            return min(self._least / rest, 1)  # P = FFᴴ + rest, and FFᴴ is below A − least
        # No bound is known beside a Vecchia factor. But it has seen each point's neighbours, so
        # the spectrum tails off, with no stray eigenvalues far below.
        return quadrature.likely_lowest() if isinstance(rest, Operator) else 0.0

    def _interval(self, records: np.ndarray) -> Interval:
        n, known = self._n, self._known
        half = n * records["excess"].mean() / 2
        rounding = n * records["rounding"].mean() * self._magnification + 4 * self._eps * abs(known)
        rounding += self._disturbance * (1 + self._disturbance)
        interval = Interval.of(known - half, n * records["value"], half + rounding)
        # The spectrum's variance is that within each probe's rule, plus that between the rules.
        offsets = records["value"] - records["value"].mean()
        size = math.sqrt(n * (records["variance"] + offsets**2).mean())
        return interval.knowing(size, (records["reach"] + np.abs(offsets)).max(), self.job.dtype)

    def _distance(self, quadrature: LogQuadrature, records: np.ndarray, count: int) -> float:
        """How many times too large the squared residuals are."""
        other, self._latest = self._look(quadrature), self._interval(records)
        half, rounding = self._n * records["excess"].mean() / 2, records["rounding"].mean()
        taken = self._latest.error - half
        goal = self.goal(self._latest.value)
        # The bound on truncation is loose, so it is kept from dominating the interval.
        allowed = min(allowed_truncation(goal, taken), max(0.7 * taken, goal / 1000))
        allowed = max(allowed, self._n * rounding)
        distance = max(other, self._n * records["excess"][-count:].mean() / 2 / allowed)
        if self._is_definite:
            return distance
        # A null vector holds about 1/n of each probe, and no residual can fall below that. With
        # few probes, all of them may hold much less.
        certain = min(0.01, 1e-4 ** (2 / count)) / self._n
        return max(distance, quadrature.least_residuals()[:count].mean() / certain)

    def _look_behind(self, preconditioner: Operator) -> None:
        """A preconditioner as singular as A hides that from CG. Inverse iteration shows it."""
        A, space, dtype = self.A, self.A.domain, self.job.dtype
        if products_left(self.monitor) < 6:
            return
        if (diagonal := A.known_diagonal()) is None:
            diagonal = space.constant(norm_estimate(A), dtype)
        y, weighted = space.random(1, dtype, self.job.rng), space.empty(1, dtype)
        for _ in range(2):
            space.weigh(diagonal, y, weighted)
            y = preconditioner.times(weighted)
            space.scale(y, 1 / space.norms(y))
        if space.dots(y, A.times(y))[0] <= 4 * self._eps * space.weigh(diagonal, y, weighted)[0]:
            raise singular(dtype)

    def _add_batch(self, count: int) -> bool:
        """Returns False, with nothing added, if the plan changes its preconditioner first."""
        monitor, preconditioner, is_first = self.monitor, self.plan.preconditioner, not self.depth
        if is_first:
            self._take_up_preconditioner()
        source = self.A.domain.random if preconditioner is None else preconditioner.sample
        quadrature = self._start(source(count, self.job.dtype, self._rng, signs=True))
        pace, next_look, width = Pace(self.plan), 1.0, len(quadrature.weights)
        while True:
            quadrature.step()
            is_last = quadrature.is_spent or monitor.stopped or products_left(monitor) < width
            if quadrature.depth >= next_look or is_last:
                next_look = quadrature.depth * 1.08
                batch = np.empty(width, _RECORD)
                batch["value"], batch["variance"], batch["reach"] = quadrature.moments()
                batch["excess"] = quadrature.excesses(self._lowest(quadrature))
                batch["rounding"] = quadrature.roundings()
                records = np.concatenate([self._records, batch[:count]])
                distance = self._distance(quadrature, records, count)
            self._latest.record(monitor)
            if distance <= 1 or is_last:
                break
            if is_first and pace.calls_for_change(math.sqrt(distance)):
                return False
            self._require_cheaper(quadrature.depth * step_cost(self.job))
        if not self._is_definite and preconditioner is not None:
            self._look_behind(preconditioner)
        self._records, self.depth, self._is_definite = records, quadrature.depth, True
        self._finish(quadrature)
        return True

    def _require_cheaper(self, cost: float) -> None:
        """Give way to the exact route if it costs no more than that."""
        if cost >= self._rival and may_form(self.A, self.monitor):
            raise FormingIsCheaper

    def _forget(self) -> None:
        self._records, self.depth = self._records[:0], 0

    def _rethinks(self, batches: float) -> bool:
        """Tell the plan how much probing is to come, and return whether it changes its mind."""
        plan = self.plan
        if batches < _BATCHES_BEFORE_RETHINKING or not isinstance(plan, AutomaticPlan):
            return False
        if self.monitor.budget < math.inf:  # a sketch would not keep to it
            return False
        # A better preconditioner counts twice: it narrows the probes' spread as well.
        plan.job = replace(plan.job, repeats=2 * batches)
        return plan.improve(Outlook(1 + self.depth // 8, self.depth))

    def run(self) -> Interval:
        monitor, job, first = self.monitor, self.job, self.job.columns - self._riders()
        require_products(monitor, 1 + self._riders())
        left = products_left(monitor) - self._riders()
        most = self.default_probes if monitor.budget == math.inf else math.inf
        widest = max(job.memory / (32 * self._n * job.dtype.itemsize), first)
        count = first = int(min(first, max(left // 8, min(2, left))))
        while True:
            if not self._add_batch(count):
                continue
            interval = self._latest
            goal = self.goal(interval.value)
            room = min(most - interval.count, products_left(monitor) // self.depth)
            if interval.is_floored(goal) or monitor.stopped or room < 2:
                return interval
            needed = min(interval.more_needed(goal), room)
            count = next_batch(needed, interval.count, min(widest, room))
            later = replace(job, columns=count)
            batches = needed / count * later.iteration_cost() / job.iteration_cost()
            if interval.count == first and self._rethinks(batches):
                self._forget()
                count = first
            else:
                self._require_cheaper(needed / count * self.depth * step_cost(later))

    def describe(self) -> str:
        probes = f"{len(self._records)} probes of depth {self.depth}"
        precision = ", float32 products" if self._disturbance else ""
        return f"Lanczos quadrature, {probes} with {self.plan.describe()}{precision}"
