"""Plans: which preconditioner to start with, and when a better one repays its set-up."""

import copy
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from mfree.backends.space import Block
from mfree.core.costs import PER_BYTE, PER_CALL
from mfree.core.monitor import Monitor
from mfree.operators.base import Operator
from mfree.operators.terms import Terms
from mfree.preconditioners.jacobi import Jacobi

_FIRST_LOOK = 10


@dataclass(frozen=True)
class Job:
    """The work that a preconditioner is to speed up."""

    A: Operator
    dtype: np.dtype
    columns: int  # right-hand sides or probes, times shifts
    reduction: float  # of the residual
    memory: float
    rng: np.random.Generator
    monitor: Monitor
    # A diagonal that varies by less than this factor is not worth scaling by.
    flat: float = 2.0
    # True where the preconditioner must keep to the range of A, for a minimum-norm solution.
    keeps_range: bool = False
    # False where the caller has a dense factorisation of its own to turn to.
    may_form: bool = False
    repeats: float = 1  # how many such jobs the preconditioner is expected to serve

    @property
    def own_dtype(self) -> np.dtype:
        """Of a preconditioner: the working precision, complex only if A is."""
        return self.A.working_dtype(np.finfo(self.dtype).dtype)

    def jacobi(self, shift: float) -> Jacobi:
        """The Jacobi preconditioner for a further shift."""
        space, dtype = self.A.domain, self.own_dtype
        diagonal = space.copy(self.A.known_diagonal(), dtype)
        if shift:
            space.update(diagonal, 1, space.constant(shift, dtype), 1)
        return Jacobi(space, diagonal)

    def iteration_cost(self, applying: float = 0) -> float:
        """Of one iteration of every repeat, with a preconditioner that costs so much to apply."""
        vectors = 4 * PER_BYTE * self.dtype.itemsize * self.A.shape[0] * self.columns
        return (self.A.cost(self.columns) + applying + vectors + 20 * PER_CALL) * self.repeats

    def iterations(self, condition: float) -> float:
        """What CG's error bound predicts."""
        return 1 + math.sqrt(condition) * math.log(2 / self.reduction) / 2


class Outlook(NamedTuple):
    """The iterations made with the present preconditioner, and those that its rate leaves to do."""

    done: int
    remaining: float


class Plan:
    """Keeps the preconditioner that it was given. Subclasses choose, and may change their mind."""

    # Whether CG may take most of its products in float32, although it works in float64.
    tolerates_float32 = False

    def __init__(self, preconditioner: Any = None) -> None:
        self.preconditioner = preconditioner

    def improve(self, outlook: Outlook) -> bool:
        """Replace the preconditioner if that is expected to save work. Returns whether it did."""
        return False

    def for_shifts(self, shifts: np.ndarray) -> Any:
        """The preconditioner for a block whose column j is shifted by a further `shifts[j]` ≥ 0."""
        return self.preconditioner

    def for_shift(self, shift: float) -> Any:
        """The preconditioner for one further shift ≥ 0."""
        return self.preconditioner

    def shifted(self, shift: float) -> "Plan":
        """A plan that keeps that preconditioner."""
        plan = Plan(self.for_shift(shift))
        plan.tolerates_float32 = self.tolerates_float32
        return plan

    def for_indefinite(self, is_singular: bool) -> "Plan":
        """What is left of the plan once the matrix has turned out not to be positive definite."""
        return self

    def describe(self) -> str:
        if self.preconditioner is None:
            return "no preconditioner"
        return getattr(self.preconditioner, "description", "the given preconditioner")


class Pace:
    """Offers a plan the outlook at ever longer intervals."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._distances, self._next_look = plan, [1e300], _FIRST_LOOK

    def calls_for_change(self, distance: float) -> bool:
        """Note a step that left the residual `distance` times its goal."""
        best = self._distances
        best.append(min(distance, best[-1]))
        done = len(best) - 1
        if done < self._next_look:
            return False
        self._next_look = done * 3 // 2
        rate = math.log(best[done // 2] / best[done]) / (done - done // 2)
        remaining = math.log(best[done]) / max(rate, 0.1 / done)
        return self._plan.improve(Outlook(done, remaining))


class PerShift:
    """A preconditioner of its own for each shift's columns."""

    def __init__(self, shifts: np.ndarray, build: Any) -> None:
        distinct, self._choice = np.unique(shifts, return_inverse=True)
        self._parts = [build(float(shift)) for shift in distinct]

    def for_columns(self, columns: np.ndarray) -> "PerShift":
        narrowed = copy.copy(self)
        narrowed._choice = self._choice[columns]
        return narrowed

    def apply_and_dot(self, x: Block, out: Block) -> np.ndarray:
        space = self._parts[0].domain
        for choice in np.unique(self._choice):
            columns = np.flatnonzero(self._choice == choice)
            space.put_columns(
                out, columns, self._parts[choice].times(space.take_columns(x, columns))
            )
        return space.dots(x, out)


class AutomaticPlan(Plan):
    """Starts with Jacobi where the diagonal is known and uneven, and otherwise with nothing."""

    def __init__(self, job: Job, terms: Terms) -> None:
        super().__init__()
        self.job, self.terms, space = job, terms, terms.space
        diagonal = None if job.keeps_range else job.A.known_diagonal()
        # Builds the present kind of preconditioner for a further shift. It must not refer to the
        # plan, or the factors would outlive the call until the garbage collector ran.
        self._build: Any = None
        if diagonal is not None:
            lowest, highest = space.extremes(diagonal)
            if lowest > 0 and (highest > job.flat * lowest or job.A.is_diagonal):
                self._adopt(job.jacobi)

    def _iteration_cost(self) -> float:
        current = self.preconditioner
        return self.job.iteration_cost(0 if current is None else current.cost(self.job.columns))

    def _remaining_cost(self, outlook: Outlook) -> float:
        # An early rate says little, so it is trusted for only so many times the work done.
        return min(outlook.remaining, 16 * outlook.done) * self._iteration_cost()

    def _adopt(self, build: Any) -> bool:
        self.preconditioner, self._build = build(0.0), build
        return True

    def for_shift(self, shift: float) -> Any:
        return self._build(shift) if shift and self._build else self.preconditioner

    def for_indefinite(self, is_singular: bool) -> Plan:
        # A scaled residual would hide that the true one lies in the null space.
        is_kept = isinstance(self.preconditioner, Jacobi) and not is_singular
        return Plan(self.preconditioner if is_kept else None)

    def for_shifts(self, shifts: np.ndarray) -> Any:
        if self._build is None:
            return None
        return PerShift(shifts, lambda shift: self._build(shift) if shift else self.preconditioner)
