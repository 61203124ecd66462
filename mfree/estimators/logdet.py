"""`logdet`: exact where that is cheap, and otherwise by a preconditioner and quadrature."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from mfree.backends.cpu.threads import serial_blas
from mfree.core import memory as memory_limits
from mfree.core.checks import as_generator, check_shifts
from mfree.core.errors import NotDefiniteError
from mfree.core.monitor import Callback, Monitor
from mfree.core.results import Estimate
from mfree.estimators.definiteness import cancelled_by_shift, proven_least
from mfree.estimators.formed import Cholesky, FormingIsCheaper, forming_cost, logdet_of_spectrum
from mfree.estimators.interval import (
    Interval,
    conclude,
    first_batch,
    goal_for,
    likely_rtol,
    products_left,
)
from mfree.estimators.log_probing import (
    LogProbing,
    logdet_floor,
    require_measurable,
    step_cost,
)
from mfree.estimators.quadrature import NoLogDeterminant
from mfree.estimators.sparse_factor import factorising_cost, logdet_by_factors
from mfree.lowrank.woodbury import Woodbury
from mfree.operators.algebra import shifted
from mfree.operators.base import Operator
from mfree.operators.eigenbasis import known_eigenbasis
from mfree.operators.entry import public
from mfree.operators.probes import require_hermitian, watched
from mfree.operators.spectrum import Spectrum, known_spectrum
from mfree.operators.terms import Terms
from mfree.operators.views import Counted
from mfree.preconditioners.choose import make_plan
from mfree.preconditioners.plan import Job, Outlook, Plan
from mfree.solvers.nullspace import Filled, Nullspace

# An exact route is taken at once if it costs less than this many steps of the first probes.
_FEW_STEPS, _USUAL_STEPS = 10, 60
_LARGE = 20_000


@public
@serial_blas
def logdet(
    A: Any,
    *,
    shift: Any = 0,
    preconditioner: Any = "auto",
    nullspace: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    budget: int | None = None,
    rng: Any = None,
    memory: float | None = None,
    callback: Callback | None = None,
    progress: bool | None = None,
    check: bool = True,
) -> Estimate:
    """The log-determinant of a positive definite `A + shift·I`, with a 95% interval.

    Args:
        A: Anything that `asoperator` takes.
        shift: One number, or a sequence, which gives arrays of values and errors.
        preconditioner: `"auto"`, `"jacobi"`, None, a `Nystrom`, or a `Solution.preconditioner`.
            With `"auto"`, the result is exact where the structure gives the eigenvalues, or where
            the matrix costs less to form than to probe.
        nullspace: Vectors that span A's null space. Their eigenvalues are left out.
        rtol: The goal is an error of `max(rtol |value|, atol)`. With neither, it is 0.1%, and
            whatever interval the budget reaches is returned.
        atol: See `rtol`.
        budget: The most products. By default, as many as 512 probes take for each shift.
    """
    options: dict[str, Any] = {"callback": callback, "progress": progress, "check": check}
    with Monitor("logdet", rtol=rtol, atol=atol, budget=budget, **options) as monitor:
        given, shifts = watched(A, monitor, square=True), check_shifts(shift)
        require_hermitian(given, monitor)
        null = None if nullspace is None else Nullspace(given, nullspace, given.dtype)
        arguments = monitor, memory, as_generator(rng), preconditioner, null
        return logdet_of_hermitian(given, shifts, *arguments)


def logdet_of_hermitian(
    A: Counted,
    shifts: np.ndarray,
    monitor: Monitor,
    memory: float | None,
    rng: np.random.Generator,
    preconditioner: Any = "auto",
    nullspace: Nullspace | None = None,
) -> Estimate:
    ascending, places = np.unique(shifts, return_inverse=True)
    routes = _Routes(A, ascending.tolist(), nullspace, monitor, memory, rng)
    intervals, method = routes.cheapest(preconditioner)
    interval = Interval.stack(intervals)[places.reshape(shifts.shape)]
    goal = goal_for(interval.value, logdet_floor(A.shape[0]), monitor)
    return conclude(interval, goal, method, monitor)


def _share_of_a_solve(job: Job) -> float:
    """How much work the plan is to expect, beside a block solve with the first probes.

    Quadrature converges twice as fast as a solve. But the goal grows with n and the probes' spread
    with √n, so a small matrix takes several batches, and so does a narrow first one.
    """
    return max(0.25, 4000 / job.A.shape[0]) if job.columns > 4 else 2


class _Routes:
    """The ways to an interval for each of some ascending shifts.

    A null space is filled with a typical eigenvalue, whose logarithm is then taken off.
    """

    def __init__(
        self,
        A: Counted,
        shifts: list[float],
        nullspace: Nullspace | None,
        monitor: Monitor,
        memory: float | None,
        rng: np.random.Generator,
    ) -> None:
        self.A, self.shifts, self.nullspace = A, shifts, nullspace
        model = self._shifted(shifts[0])
        if nullspace is not None:  # preconditioners are built without the filling
            model = self._shifted(shifts[0] + math.sqrt(np.finfo(A.dtype).eps) * nullspace.stand_in)
        allowance = memory_limits.allowance(memory)
        self.job = Job(model, A.dtype, first_batch(A), 1e-3, allowance, rng, monitor)

    def _shifted(self, shift: float) -> Operator:
        return shifted(self.A.operator, shift, self.A.domain)

    @cached_property
    def _least(self) -> float:
        return proven_least(self._shifted(self.shifts[0]))

    def _offset(self, shift: float) -> float:
        null = self.nullspace
        # A shift that makes the filling negative also makes A indefinite, which is found later.
        return 0.0 if null is None else -null.count * math.log(abs(null.stand_in + shift) or 1)

    def cheapest(self, choice: Any) -> tuple[list[Interval], str]:
        job, is_automatic = self.job, isinstance(choice, str) and choice == "auto"
        if not is_automatic:
            return self._probed(choice, math.inf)
        if spectrum := known_spectrum(self.A.operator) or self._spectrum_of_factors():
            return self._from_spectrum(spectrum), "exact, from the known eigenvalues"
        dense = forming_cost(self.A, 0.9, job.monitor, job.memory)
        # Pricing the factors of a large grid would take longer than probing it.
        is_priced = self.nullspace is None and (self._least <= 0 or self.A.shape[0] < _LARGE)
        sparse = factorising_cost(job.A, job.memory) if is_priced else math.inf
        rival = min(dense, sparse)
        if min(dense / _FEW_STEPS, sparse / _USUAL_STEPS) > step_cost(job):
            with suppress(FormingIsCheaper):
                try:
                    return self._probed(choice, rival)
                except NoLogDeterminant:
                    raise
                except NotDefiniteError:
                    # A factorisation failed. Probes without one tell which of the faults it is.
                    return self._probed(None, rival)
        if sparse < dense:
            intervals = [logdet_by_factors(self._shifted(s), job.rng) for s in self.shifts]
            return intervals, "exact, by a sparse factorisation"
        return self._formed(), "exact, by Cholesky of every column"

    def _spectrum_of_factors(self) -> Spectrum | None:
        basis = known_eigenbasis(Terms.of(self.A.operator), self.job.memory)
        if not basis or basis.setup_cost > _USUAL_STEPS * step_cost(self.job):
            return None
        lowest = basis.spectrum.shifted(self.shifts[0])
        return basis.spectrum if lowest.is_resolved(likely_rtol(self.job.monitor)) else None

    def _from_spectrum(self, spectrum: Spectrum) -> list[Interval]:
        if self.nullspace is not None:
            kept = np.argsort(np.abs(spectrum.values))[self.nullspace.count :]
            spectrum = Spectrum(*(part[kept] for part in spectrum))
        return [logdet_of_spectrum(spectrum.shifted(s), self.A.dtype) for s in self.shifts]

    def _formed(self) -> list[Interval]:
        (matrix, eps), rows = self.A.on_host(), np.arange(self.A.shape[0])
        if self.nullspace is not None:
            basis = self.A.domain.rows(self.nullspace.basis, rows)
            matrix += self.nullspace.stand_in * basis @ basis.conj().T
        intervals = []
        for shift in self.shifts:
            own = matrix if shift == self.shifts[-1] else matrix.copy()
            own[rows, rows] += shift
            found = Cholesky(
                own, eps, self.A.dtype, cancelled_by_shift(self._shifted(shift))
            ).logdet
            intervals.append(replace(found, value=found.value + self._offset(shift)))
        return intervals

    def _probed(self, choice: Any, rival: float) -> tuple[list[Interval], str]:
        """The least shift chooses the preconditioner. The others reuse what went into it."""
        job, monitor, least = self.job, self.job.monitor, self.shifts[0]
        repeats = len(self.shifts) * _share_of_a_solve(job)
        first = make_plan(choice, replace(job, repeats=repeats), len(self.shifts))
        require_measurable(first, monitor.name)
        budget = monitor.budget
        intervals: list[Interval] = []
        for index, shift in enumerate(self.shifts):
            plan, whole = first.shifted(shift - least) if index else first, self._shifted(shift)
            if self.nullspace is not None:
                plan, whole = _FilledPlan(plan, self.nullspace), Filled(whole, self.nullspace)
            lowest = max(self._least, 0) + shift - least  # the first run has shown A to be definite
            probing = LogProbing(
                self.A.replaced(whole),
                job,
                plan,
                lowest,
                job.rng,
                rival=rival,
                is_tailored=choice == "auto" and self.nullspace is None,
                offset=self._offset(shift),
            )
            if budget < math.inf:  # an equal share for each shift that is left
                share = products_left(monitor) // (len(self.shifts) - index)
                monitor.budget = monitor.products + share
            try:
                intervals.append(probing.run())
            finally:
                monitor.budget = budget
            if not index:
                method = probing.describe()
        return intervals, method


class _FilledPlan(Plan):
    """Gives another plan's preconditioners the filling that the operator has."""

    def __init__(self, plan: Plan, nullspace: Nullspace) -> None:
        self._plan, self._nullspace = plan, nullspace
        self._fill()

    def _fill(self) -> None:
        self.preconditioner = rest = self._plan.preconditioner
        if rest is not None:
            null = self._nullspace
            weights = np.full(null.count, math.sqrt(null.stand_in))
            self.preconditioner = Woodbury(
                rest.domain, null.basis, rest, rest.description, weights=weights
            )

    def improve(self, outlook: Outlook) -> bool:
        if is_changed := self._plan.improve(outlook):
            self._fill()
        return is_changed
