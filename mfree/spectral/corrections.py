"""How Davidson's method corrects its residuals, for the smallest values and for interior ones."""

import math
import weakref
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import scipy.linalg

from mfree.backends.space import Block
from mfree.core.costs import PER_CALL
from mfree.core.errors import NotDefiniteError
from mfree.krylov.chebyshev import filtered_correction
from mfree.krylov.davidson import Request
from mfree.krylov.minres import MinimalResiduals
from mfree.krylov.tridiagonal import Tridiagonal
from mfree.operators.base import Operator, single_dtype
from mfree.preconditioners.choose import make_plan
from mfree.preconditioners.plan import Job, Pace, Plan
from mfree.solvers.factorised import Price
from mfree.solvers.repeated import RepeatedSolves
from mfree.spectral.problem import Problem

_RANGE_STEPS = 16
_DEGREES = (32, 16, 8, 4)


class Pencil(Protocol):
    """M as `B⁻¹A`, with A and B Hermitian on plain vectors. For triplets, A is the Gram matrix."""

    sparse_entries: int  # or 0, if there is no sparse factorisation

    def shifted(self, shift: float) -> Operator:
        """A − shift·B, with its products uncounted."""

    def weighted(self, inverse: Operator) -> Operator:
        """From an approximate inverse of that, one of M − shift."""

    def lower_bound(self, lowest: float) -> float:
        """A likely one on M's spectrum, given its least Ritz value."""

    def price(self, shift: float) -> Price: ...

    def factor(self, shift: float, *, is_definite: bool) -> Operator | None:
        """(A − shift·B)⁻¹, or None if that is not definite although it should be."""


class _Corrector:
    def __init__(self, problem: Problem, pencil: Pencil, choice: Any, width: int) -> None:
        # The problem holds its corrector, and a cycle would keep the factors alive after the call.
        self._problem: Problem = weakref.proxy(problem)
        self._pencil: Pencil = weakref.proxy(pencil)
        self._choice, self.width = choice, width
        self._is_automatic = isinstance(choice, str) and choice == "auto"
        self._factor: Operator | None = None
        self._may_factor = self._is_automatic and pencil.sparse_entries > 0
        self._price: Price | None = None
        self._used: dict[str, None] = {}
        self.lowest, self.highest = self._spectral_range()

    def _spectral_range(self) -> tuple[float, float]:
        """The least Ritz value of a short Lanczos run, and a likely bound above the spectrum."""
        problem = self._problem
        lanczos = Tridiagonal(problem.M, problem.space.random(1, problem.dtype, problem.rng))
        while len(lanczos.alphas) < min(_RANGE_STEPS, problem.space.size):
            lanczos.step()
            if lanczos.betas[-1][0] == 0:
                break
        alphas, betas = np.ravel(lanczos.alphas), np.ravel(lanczos.betas)
        values, vectors = scipy.linalg.eigh_tridiagonal(alphas, betas[:-1])
        problem.note_extreme(max(-values[0], values[-1]))
        slack = abs(betas[-1] * vectors[-1, -1]) + 0.01 * (values[-1] - values[0])
        return float(values[0]), float(values[-1] + slack)

    def _plan(self, shift: float, columns: int) -> Plan:
        """For A − shift·B, which should be positive definite."""
        problem = self._problem
        arguments = problem.dtype, columns, 1e-8, problem.memory, problem.rng, problem.monitor
        return make_plan(self._choice, Job(self._pencil.shifted(shift), *arguments, flat=16.0))

    def _consider_factor(self, shift: float, budget: float, *, is_definite: bool) -> None:
        """Factorise, once the budget covers that."""
        if not self._may_factor or budget < 3000 * self._pencil.sparse_entries:
            return
        self._price = self._price or self._pencil.price(shift)
        self._may_factor = self._price.fits(self._problem.memory, self._problem.dtype)
        if self._may_factor and self._price.cost <= budget:
            self._may_factor = False
            self._factor = self._pencil.factor(shift, is_definite=is_definite)

    def describe(self) -> str:
        return " and ".join(self._used) or "no preconditioner"


class LowEnd(_Corrector):
    """A preconditioner where the values lie near a bound below them, or else a Chebyshev filter."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        problem, width = self._problem, self.width
        self._shift = self._pencil.lower_bound(self.lowest)
        # The filter is to cost a few times as much as the rest of a step.
        multiplying = problem.M.cost(width) + 50 * problem.space.size * width + 10 * PER_CALL
        affordable = 12 * (problem.effort.step(8 * width, width) - problem.M.cost(width))
        is_allowed = self._is_automatic and not problem.effort.is_expensive(problem.k)
        self._degree = next((d for d in _DEGREES if is_allowed and d * multiplying < affordable), 1)
        self._inverse: Operator | None = None
        # What a solve would build for a sparse matrix does no better than the filter or the factor.
        self._is_stuck = self._pencil.sparse_entries > 0

    @cached_property
    def _solver_plan(self) -> Plan:
        try:
            return self._plan(self._shift, self.width)
        except NotDefiniteError:
            if not self._is_automatic:
                raise
            return Plan()

    @cached_property
    def _pace(self) -> Pace:
        return Pace(self._solver_plan)

    def _preconditioner(self, distance: float) -> Operator | None:
        problem = self._problem
        budget = 2 * problem.spent() + 200 * problem.effort.step(8 * self.width, self.width)
        self._consider_factor(self._shift, budget, is_definite=True)
        if self._factor is not None:
            return self._factor
        if not self._is_stuck:
            try:  # each product of a filter counts as an iteration of a solve
                for _ in range(self._degree if self._inverse is None else 1):
                    self._pace.calls_for_change(max(distance, 2.0))
            except NotDefiniteError:
                self._is_stuck = True
        return self._solver_plan.preconditioner

    def __call__(self, request: Request) -> Block:
        problem, values = self._problem, request.values
        self.highest = max(self.highest, values[-1] + 0.01 * (values[-1] - values[0]))
        problem.note_lowest(values[0])
        cut = values[min(problem.tracked, len(values) - 1)]
        is_low = (cut - self._shift) * max(self._degree**2 / 16, 2) < self.highest - self._shift
        is_low &= values[0] >= self._shift
        inverse = (
            self._preconditioner(request.distance) if is_low or not self._is_automatic else None
        )
        self._inverse = None if inverse is None else self._pencil.weighted(inverse)
        if self._inverse is not None:
            self._used[getattr(inverse, "description", "the given preconditioner")] = None
            return self._inverse.times(request.residuals)
        # A cluster may reach past the tracked values, and a filter that starts in it does little.
        cut = max(cut, request.own[-1] + 2 * (self.highest - cut) / self._degree**2)
        if self._degree == 1 or cut >= self.highest:
            return request.residuals
        self._used["a Chebyshev filter"] = None
        space, dtype = problem.space, problem.dtype
        is_single = self._pencil.sparse_entries > 50_000 and 1e-6 < self.highest - cut < 1e6
        residuals = space.as_block(request.residuals, single_dtype(dtype) if is_single else dtype)
        damped = cut, self.highest
        # A filter that favours the lowest value too much drowns the others in its rounding error.
        growth = math.acosh(1 + 2 * (cut - min(values[0], self.lowest)) / (self.highest - cut))
        allowed = -math.log(np.finfo(residuals.dtype).eps) / 2
        degree = max(1, int(allowed / max(growth, allowed / self._degree) + 1e-9))
        correction = filtered_correction(problem.M, residuals, request.own, damped, degree)
        return space.as_block(correction, dtype)

    def for_check(self, level: float, deflated: int) -> Operator | None:
        return self._inverse


class Interior(_Corrector):
    """Shift and invert: by a sparse factorisation where that is affordable, or else by MINRES.

    Davidson's method corrects what a solve gets wrong, so a few digits are enough.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        problem = self._problem
        # Slightly off the target, which may be an eigenvalue.
        offset = 0.73 * problem.target.eps**0.75 * problem.target.norm
        self._shift = problem.in_model(problem.target.near + offset)
        self._solves: RepeatedSolves | None = None

    def _by_minres(self) -> RepeatedSolves:
        problem, pencil = self._problem, self._pencil
        # A + |τ| is definite, and near |A − τ| at the top of the spectrum, where Nyström works.
        is_tail = (
            0 <= self._shift < self.highest / 100
            and pencil.lower_bound(self.lowest) > -1e-3 * self.highest
        )
        is_planned = not self._is_automatic or (is_tail and not pencil.sparse_entries)
        self._plan_used = self._plan(-abs(self._shift), self.width) if is_planned else Plan()
        system = problem.counted(pencil.shifted(self._shift))
        limits = {"rtol": 1e-4, "maxiter": 4 * problem.space.size, "check": False}
        methods, plan = [MinimalResiduals], self._plan_used
        return RepeatedSolves(
            system, methods, problem.memory, problem.rng, lambda job: plan, **limits
        )

    def __call__(self, request: Request) -> Block:
        problem = self._problem
        budget = problem.spent() + 30 * math.sqrt(problem.space.size) * problem.effort.step(0, 8)
        self._consider_factor(self._shift, 4 * budget, is_definite=False)
        if self._factor is not None:
            self._used[getattr(self._factor, "description", "")] = None
            return self._pencil.weighted(self._factor).times(request.residuals)
        self._solves = self._solves or self._by_minres()
        correction = self._pencil.weighted(self._solves).times(request.residuals)
        self._used = {f"inner MINRES with {self._plan_used.describe()}": None}
        return correction

    def for_check(self, level: float, deflated: int) -> Operator | None:
        inverse = self._factor
        if inverse is None and self._solves is not None:
            inverse = self._plan_used.preconditioner
        return None if inverse is None else self._pencil.weighted(inverse)
