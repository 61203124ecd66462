"""Running a recurrence in rounds, each from the true residual, until every column is done.

A round ends when its recursive residuals meet their goals, or when the plan has found a better
preconditioner. A column whose true residual a whole round fails to halve has been stopped by
rounding.
"""

import math
from typing import Any

import numpy as np

from mfree.backends.space import Block
from mfree.core.costs import PER_BYTE
from mfree.core.monitor import Monitor
from mfree.krylov.cg import (
    Breakdown,
    ConjugateGradients,
    MixedPrecisionGradients,
    OrthogonalityGuard,
    ShiftedFollowers,
)
from mfree.preconditioners.plan import Pace, Plan
from mfree.solvers.systems import System, unit_scales

# For each row, the cost of a product with eight columns that is no dearer than copying blocks.
_CHEAP_BLOCK = 3000


class Diverged(Exception):
    """A residual grew by more than any matrix that is not numerically singular allows."""


class Round:
    """One recurrence's corrections to some columns, which drop out as they reach their goals."""

    def __init__(
        self, system: System, recurrence: Any, columns: np.ndarray, units: np.ndarray, depth: float
    ) -> None:
        """No residual is reduced by more than the factor `depth`."""
        self._system, self._recurrence = system, recurrence
        self.columns, self.units, self._live = columns, units, np.arange(len(columns))
        self.is_finished = np.zeros(len(columns), bool)
        eps = float(np.finfo(system.b.dtype).eps)
        # The true residual lies a little above the recursive one; a later round aims well below.
        self._margin, self._blow_up = 0.95 if depth == eps else 0.5, 1 / eps
        self._lowest = depth * np.sqrt(recurrence.squares)
        self._done: Block = None
        self._is_cheap = len(columns) > 4 and system.A.cost(8) < _CHEAP_BLOCK * system.space.size
        self._aim()

    def _aim(self) -> None:
        system, live = self._system, self._live
        columns, units = self.columns[live], self.units[live]
        self._goals = system.goals(columns, units)
        # Each live column's lowest goal, and the factor that makes its residual a relative one.
        self._limits = self._lowest[live].tolist(), (units / system.first_norms[columns]).tolist()

    def measure(self) -> tuple[float, float]:
        """The worst relative residual, and the most times its goal that a residual is."""
        # Python's floats are several times faster than NumPy's arrays at these sizes.
        worst, distances, squares = 0.0, [], self._recurrence.squares.tolist()
        goals = self._goals(self._recurrence)
        for square, goal, lowest, factor in zip(squares, goals, *self._limits, strict=True):
            if not (norm := math.sqrt(square)) < self._blow_up:
                raise Diverged
            worst = max(worst, norm * factor)
            distances.append(norm / max(self._margin * goal, lowest))
        if (least := min(distances)) <= 1:
            is_done = np.array(distances) <= 1
            # Narrowing copies every block, which costs more than a few cheap columns' steps. But
            # a column that is far past its goal is on its way to a breakdown.
            if not self._is_cheap or least < 0.05 or 2 * is_done.sum() > len(is_done):
                self._retire(is_done)
        return worst, max(distances)

    def _retire(self, is_done: np.ndarray) -> None:
        self.is_finished[self._live[is_done]] = True
        if not is_done.all():
            self._done = self.corrections()  # `keep` leaves the old block to us
            self._live = self._live[~is_done]
            self._aim()
            self._recurrence.keep(np.flatnonzero(~is_done))

    def corrections(self) -> Block:
        if self._done is None:
            return self._recurrence.x
        self._system.space.put_columns(self._done, self._live, self._recurrence.x)
        return self._done


class Rounds:
    present: Round

    def __init__(self, system: System, plan: Plan, monitor: Monitor, memory: float) -> None:
        self.system, self.plan, self.monitor, self._memory = system, plan, monitor, memory
        self.is_stalled = np.zeros(system.b.shape[1], bool)
        self.techniques: set[str] = set()
        self.longest_step = 0.0  # the largest ‖correction‖ / ‖residual‖ so far
        self._trouble: Breakdown | None = None
        self._needs_guard = False
        self._eps = float(np.finfo(system.b.dtype).eps)

    def run(self, kind: Any) -> None:
        system, space = self.system, self.system.space
        depth = self._eps
        while not self.monitor.exhausted:
            columns = np.flatnonzero(~system.is_met() & ~self.is_stalled)
            if not len(columns):
                return
            before = system.norms[columns]
            units = unit_scales(before)
            correction, is_finished = self._round(kind, columns, units, depth)
            self.longest_step = max(self.longest_step, space.norms(correction).max())
            space.update(correction, units, space.take_columns(system.x, columns), 1)
            system.move(columns, correction, only_if_better=is_finished | bool(self._trouble))
            if self._trouble:  # raised only now, so that what came before it is kept
                trouble, self._trouble = self._trouble, None
                raise trouble
            has_failed = is_finished & ~(system.norms[columns] <= before / 2)
            if depth > self._eps:
                self.is_stalled[columns] = has_failed
            # What a whole round leaves is the recurrence's rounding error, or A's own, and a short
            # round tells which. One that went astray may have done so late, so it is tried shorter.
            if has_failed.any() and depth == self._eps:
                depth = 0.25
            elif is_finished.all():
                depth = max(depth, 0.01)

    def _guard(self, recurrence: Any) -> OrthogonalityGuard | None:
        """Reorthogonalise for as long as that costs less than a product, and memory lasts."""
        system, dtype = self.system, self.system.b.dtype
        size = system.space.size * dtype.itemsize
        capacity = min(system.A.cost(1) / (2 * PER_BYTE * size), self._memory / size)
        is_plain = isinstance(recurrence, ConjugateGradients) and recurrence.preconditioner is None
        if not is_plain or recurrence.r.shape[1] > 1 or capacity < min(64, system.space.size / 4):
            return None
        capacity = min(int(capacity * 2), system.space.size)
        return OrthogonalityGuard(system.space, capacity, dtype, self._needs_guard)

    def _start(self, kind: Any, columns: np.ndarray, units: np.ndarray) -> Any:
        system, preconditioner = self.system, self.plan.preconditioner
        if system.shifts is not None and np.ptp(system.shifts):
            preconditioner = self.plan.for_shifts(system.shifts[columns] - system.shifts.min())
        if kind is ConjugateGradients and self.plan.tolerates_float32:
            kind = MixedPrecisionGradients
            self.techniques.add("float32 products with float64 corrections")
        recurrence = system.recurrence(kind, columns, units, preconditioner)
        recurrence.guard = self._guard(recurrence)
        return recurrence

    def _round(
        self, kind: Any, columns: np.ndarray, units: np.ndarray, depth: float
    ) -> tuple[Block, np.ndarray]:
        """The corrections, in those units, and which of them reached their goals."""
        monitor, size = self.monitor, self.system.space.size
        recurrence, pace = self._start(kind, columns, units), Pace(self.plan)
        self.present = present = Round(self.system, recurrence, columns, units, depth)
        # Exact arithmetic ends in n steps. A run that outlasts them starts again under the guard.
        guard = recurrence.guard
        can_end = guard is not None and guard.capacity == size and not self._needs_guard
        overdue = len(monitor.history) + size + 1 if can_end else math.inf
        while not monitor.exhausted:
            try:
                recurrence.step()
            except Breakdown as breakdown:
                self._trouble = breakdown
                break
            residual, distance = present.measure()
            monitor.record(residual)
            if distance <= 1:
                break
            if len(monitor.history) > overdue and distance > 100:
                self._needs_guard = True
                break
            if not monitor.exhausted and pace.calls_for_change(distance):
                break
        if guard is not None and guard.is_needed:
            self.techniques.add("reorthogonalised")
        return present.corrections(), present.is_finished

    def follow_shifts(self) -> None:
        """Start every shift from one run of CG on the least, whose residuals are the largest."""
        system, space, monitor = self.system, self.system.space, self.monitor
        assert system.shifts is not None
        least, r = float(system.shifts.min()), space.take_columns(system.r, np.zeros(1, int))
        leader = ConjugateGradients(system.square, r, None, np.array([least]) if least else None)
        leader.guard = self._guard(leader)
        followers, pace = ShiftedFollowers(leader, system.shifts - least), Pace(self.plan)
        size = math.sqrt(leader.squares[0])
        goal = max(system.shared_goal(), self._eps * size)
        while not monitor.exhausted:
            followers.step()
            norm = math.sqrt(leader.squares[0])
            monitor.record(norm / size)
            if not norm < size / self._eps:
                raise Diverged
            # With its residuals kept orthogonal, one column finds what a sketch would, for less.
            if norm <= goal or (leader.guard is None and pace.calls_for_change(norm / goal)):
                break
        self.techniques.add("one Krylov space for all shifts")
        columns = np.arange(len(system.shifts))
        space.update(followers.x, 1, system.x, 1)
        system.move(columns, followers.x, only_if_better=np.zeros(len(columns), bool))
