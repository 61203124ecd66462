"""What all solvers share: taking in the system, choosing the recurrence, and the verdict."""

import math
from typing import Any

import numpy as np

from mfree.backends.array_api.devices import device_of
from mfree.backends.space import Block
from mfree.core import memory as memory_limits
from mfree.core.checks import as_floats, as_generator, check_finite, check_shifts
from mfree.core.errors import NotDefiniteError
from mfree.core.monitor import Monitor
from mfree.core.results import Solution
from mfree.krylov.cg import Breakdown, ConjugateGradients
from mfree.krylov.minres import MinimalResiduals
from mfree.operators.algebra import shifted
from mfree.operators.base import Operator
from mfree.operators.convert import is_bare_callable
from mfree.operators.derived import Gram
from mfree.operators.probes import (
    norm_estimate,
    normalised,
    require_adjoint,
    require_hermitian,
    watched,
)
from mfree.preconditioners.choose import make_plan
from mfree.preconditioners.plan import AutomaticPlan, Job, Plan
from mfree.solvers.nullspace import Filled, Nullspace
from mfree.solvers.rounds import Diverged, Rounds
from mfree.solvers.systems import LeastSquares, System

_WORKING_BLOCKS = 12
_NAMES = {ConjugateGradients: "CG", MinimalResiduals: "MINRES"}


def callable_options(A: Any, b: Any) -> dict[str, Any]:
    if not is_bare_callable(A):
        return {}
    b = b if device_of(b) else as_floats(b, "b")
    if b.ndim != 1:
        raise ValueError(
            f"b has shape {tuple(b.shape)}, which could be an image or several right-hand sides; "
            "say which with asoperator(A, dims=...) or asoperator(A, shape=...)"
        )
    return {"shape": (len(b), len(b)), "like": b}


class Solver:
    """One call of a Hermitian solver. `methods` are the recurrences to try, in turn."""

    _is_square = True
    _unit = 1.0  # by which A has been divided

    def __init__(
        self, A: Any, b: Any, shift: Any, monitor: Monitor, memory: float | None, rng: Any
    ) -> None:
        self.monitor, self._rng = monitor, as_generator(rng)
        self._memory = memory_limits.allowance(memory)
        self._A = A = watched(A, monitor, square=self._is_square, **callable_options(A, b))
        shifts = check_shifts(shift)
        self._is_path, self._shifts = shifts.ndim == 1, np.atleast_1d(shifts)
        given, self._form = A.codomain.adopt(b, "b")
        check_finite(A.codomain.norms(given), "b")
        self.dtype, self._count = A.working_dtype(given.dtype), given.shape[1]
        self._eps = float(np.finfo(self.dtype).eps)
        columns = self._count * len(self._shifts)
        size = _WORKING_BLOCKS * max(A.shape) * columns * self.dtype.itemsize
        memory_limits.require(size, f"solving for {columns} columns")
        self._b = self._repeated(A.codomain, A.codomain.copy(given, self.dtype))
        if not np.isfinite(A.codomain.norms(self._b)).all():
            raise ValueError(f"b overflows {self.dtype}, the precision of A")
        self._rtol, self._atol = monitor.relative_tolerance(self.dtype), monitor.atol or 0.0
        monitor.default_maxiter(50 * min(A.shape) + 1000)
        self._nullspace: Nullspace | None = None
        self._looks_singular = False

    def _repeated(self, space: Any, block: Block) -> Block:
        """A copy of the columns for each shift."""
        copies = len(self._shifts)
        return (
            space.take_columns(block, np.tile(np.arange(self._count), copies))
            if copies > 1
            else block
        )

    def _further_shifts(self, least: float) -> np.ndarray | None:
        further = np.repeat(self._shifts - least, self._count)
        return further if further.any() else None

    def _pose(self, nullspace: Any) -> tuple[System, Job]:
        A, least = self._A, float(self._shifts.min())
        require_hermitian(A, self.monitor)
        whole = model = shifted(A.operator, least, A.domain)
        if nullspace is not None:
            self._nullspace = Nullspace(A, nullspace, self.dtype)
            for _ in range(2):
                self._nullspace.remove(self._b)
            whole = Filled(whole, self._nullspace)
            # Preconditioners are built without the filling, so this keeps theirs invertible.
            model = shifted(model, 1e3 * self._eps * self._nullspace.stand_in, A.domain)
        shifts = self._further_shifts(least)
        system = System(A.replaced(whole), self._b, shifts, self._rtol, self._atol)
        return system, self._job(model, may_form=nullspace is None)

    def _job(self, model: Operator, **traits: Any) -> Job:
        reduction = min(max(self._rtol, self._eps), 0.5)
        arguments = self._b.shape[1], reduction, self._memory, self._rng, self.monitor
        return Job(model, self.dtype, *arguments, **traits)

    def _warm_start(self, system: System, x0: Any) -> None:
        space, columns = system.space, np.arange(self._b.shape[1])
        parts = list(x0) if self._is_path and np.ndim(x0) > (self._form != "vector") + 1 else [x0]
        blocks = [space.adopt(part, "x0")[0] for part in parts]
        if len(blocks) not in (1, len(self._shifts)) or blocks[0].shape[1] != self._count:
            raise ValueError(f"x0 has shape {np.shape(x0)}, which is not that of the solution")
        if blocks[0].dtype.kind == "c" and self.dtype.kind != "c":
            raise TypeError("x0 is complex, but the system is real")
        x = space.empty(len(columns), self.dtype)
        for index, own in enumerate(columns.reshape(len(self._shifts), -1)):
            space.put_columns(x, own, blocks[index % len(blocks)])
        check_finite(space.norms(x), "x0")
        space.scale(x, (system.sizes > 0) / system.scales * self._unit)
        if self._nullspace is not None:
            self._nullspace.remove(x)
        system.move(columns, x, only_if_better=np.zeros(len(columns), bool))

    def run(
        self, methods: list[Any], preconditioner: Any, *, x0: Any = None, nullspace: Any = None
    ) -> Solution:
        system, job = self._pose(nullspace)
        if x0 is not None and self._count:
            self._warm_start(system, x0)
        if isinstance(preconditioner, Plan):
            self.plan = preconditioner
        elif isinstance(preconditioner, str) and preconditioner == "auto" and system.is_met().all():
            self.plan = Plan()
        else:
            self.plan = make_plan(preconditioner, job, len(set(self._shifts)))
        self._rounds = rounds = Rounds(system, self.plan, self.monitor, self._memory)

        if methods == [MinimalResiduals] and isinstance(self.plan, AutomaticPlan):
            methods = methods * 2  # the plan takes A to be definite until it learns better
        for tried, method in enumerate(methods, 1):
            self.method = method
            try:
                self._iterate(rounds, is_cold=x0 is None)
                break
            except (Breakdown, Diverged, NotDefiniteError) as trouble:
                self._diagnose(trouble, system, is_last=tried == len(methods))
            self.plan = rounds.plan = self.plan.for_indefinite(self._looks_singular)
        return self._verdict(system, rounds)

    def present_iterate(self) -> Any:
        """The solution so far, for a callback. There must be one column."""
        system, present = self._rounds.system, self._rounds.present
        x = system.space.copy(present.corrections())
        system.space.update(x, present.units * system.scales, system.x, system.scales)
        return self._shaped(system, x)

    def _iterate(self, rounds: Rounds, is_cold: bool) -> None:
        system = rounds.system
        is_shared = self._count == 1 and len(self._shifts) > 1 and system.shifts is not None
        is_plain = self.method is ConjugateGradients and self.plan.preconditioner is None
        if is_shared and is_plain and is_cold and not system.is_met().any():
            rounds.follow_shifts()
        rounds.run(self.method)

    def _diagnose(self, trouble: Exception, system: System, is_last: bool) -> None:
        """Raise if the input is at fault, or else note what is suspected."""
        if isinstance(trouble, Breakdown) and trouble.culprit != "A":
            raise NotDefiniteError("the preconditioner is not positive definite") from None
        A, is_cg = system.square, self.method is ConjugateGradients
        if isinstance(trouble, Breakdown) and is_cg and trouble.is_negative(A, norm_estimate(A)):
            trouble = NotDefiniteError("a direction of negative curvature was met")
        if not isinstance(trouble, NotDefiniteError):
            self._looks_singular = True
            # One more try may find b in the range after all; a long one would only run wild.
            spent = len(self.monitor.history)
            self.monitor.maxiter = min(self.monitor.maxiter, 3 * spent + 100)
        elif is_last:
            advice = "solve and minres take indefinite matrices"
            raise NotDefiniteError(f"A is not positive definite: {trouble}. {advice}") from None

    def _backward_errors(self, system: System) -> np.ndarray:
        norm = norm_estimate(system.square) + (0 if system.shifts is None else system.shifts)
        return system.norms / (norm * system.space.norms(system.x) + system.first_norms)

    def _verdict(self, system: System, rounds: Rounds) -> Solution:
        is_met, notes = system.is_met(), sorted(rounds.techniques)
        is_at_rounding = rounds.is_stalled & ~is_met
        if is_at_rounding.any():
            is_at_rounding &= self._backward_errors(system) <= 16 * self._eps
            is_good = is_at_rounding & (system.norms <= self._eps**0.25 * system.first_norms)
            if isinstance(system, LeastSquares):
                is_good |= rounds.is_stalled & ~is_met & (system.normal_residuals() <= self._rtol)
            if self._looks_singular:  # a huge x has a small backward error, whatever b is
                growth = norm_estimate(system.square) * system.space.norms(system.x)
                is_good &= growth <= max(self._eps**-0.5, 1e5) * system.first_norms
            if self.monitor.rtol is None and is_good.any():
                is_met = is_met | is_good
                notes.append("stopped at rounding level, as a direct solver would be")
        x = system.space.copy(system.x)
        if self._nullspace is not None:
            self._nullspace.remove(x)
        system.space.scale(x, system.scales / self._unit)
        if not np.isfinite(system.space.norms(x)).all():
            raise ValueError(f"the solution overflows {self.dtype}; scale b down")
        normal = system.normal_residuals() if isinstance(system, LeastSquares) else None
        name = _NAMES.get(self.method, "iterative refinement") + "LS" * (normal is not None)
        solution = Solution(
            x=self._shaped(system, x),
            residual=self._per_column(system.relative_residuals()),
            normal_residual=None if normal is None else self._per_column(normal),
            preconditioner=self.plan.preconditioner,
            converged=bool(is_met.all()),
            method=", ".join([f"{name} with {self.plan.describe()}", *notes]),
            **self.monitor.report(),
        )
        return self.monitor.conclude(
            solution, lambda: self._failure(rounds, is_met, is_at_rounding)
        )

    def _shaped(self, system: System, x: Block) -> Any:
        space = system.space
        if not self._is_path:
            return space.export(x, self._form)
        groups = np.arange(x.shape[1]).reshape(len(self._shifts), self._count)
        return space.export_stack([space.take_columns(x, own) for own in groups], self._form)

    def _per_column(self, values: np.ndarray) -> Any:
        values = values.reshape(len(self._shifts), self._count)
        values = values[:, 0] if self._form in ("vector", "image") else values
        return values if self._is_path else values[0]

    def _failure(self, rounds: Rounds, is_met: np.ndarray, is_at_rounding: np.ndarray) -> str:
        system, dtype = rounds.system, self.dtype
        worst = (system.norms / system.first_norms)[~is_met].max()
        state = f"the residual is {worst:.1e} after {len(self.monitor.history)} iterations"
        limit = f"{dtype} cannot reach rtol={self._rtol:.1e} here"
        if is_at_rounding[~is_met].all() and worst < 0.01 and not self._looks_singular:
            remedy = "Loosen rtol, or use float64" if self._eps > 1e-10 else "Loosen rtol"
            return f"{state}, and {limit}. {remedy}."
        # A step that A all but annihilates shows a null vector.
        shrinkage = rounds.longest_step * norm_estimate(system.square) * self._eps
        if self._looks_singular or shrinkage > 1e-3:
            other = ", or else not positive definite" * (self.method is ConjugateGradients)
            return (
                f"{state}, and {limit}: A is singular at this precision, with b outside its "
                f"range{other}. Use lstsq, a shift, or nullspace=."
            )
        if self.monitor.exhausted:
            return f"{state}. Raise maxiter, loosen rtol, or give a better preconditioner."
        return f"{state} and has stopped falling: A's products are too inexact. Loosen rtol."


class LeastSquaresSolver(Solver):
    _is_square = False

    def _pose(self, nullspace: Any) -> tuple[System, Job]:
        A, least = self._A, float(self._shifts.min())
        if least < 0:
            raise ValueError(f"shift must be at least 0, not {least}")
        require_adjoint(A, self.monitor)
        norm = norm_estimate(A)
        if not self._eps < (norm or 1) < 1 / self._eps:  # its square is to stay far from the limits
            A, self._unit, _ = normalised(A, math.sqrt(self._shifts.max()))
            self._shifts = self._shifts / self._unit / self._unit
            norm, least = norm / self._unit, float(self._shifts.min())
        arguments = A, self._b, self._further_shifts(0.0), self._rtol, self._atol
        model = shifted(Gram(A.operator), least, A.domain)
        # Scaling the columns would change which solution has the least norm, unless it is unique.
        # At sqrt(eps), fitting the large columns alone would pass for a solution.
        normal_rtol = 16 * self._eps if self.monitor.rtol is None else self._rtol
        return LeastSquares(norm, normal_rtol, *arguments), self._job(
            model, flat=100.0, keeps_range=least == 0
        )
