"""`Inverse`: a solver as an operator, which keeps its set-up between products."""

from functools import partial
from typing import Any

import numpy as np

from mfree.backends.space import Block
from mfree.core import memory as memory_limits
from mfree.core.checks import as_generator, check_real, check_tolerance
from mfree.core.errors import NotDefiniteError
from mfree.core.monitor import Monitor
from mfree.krylov.cg import ConjugateGradients, Recurrence
from mfree.krylov.minres import MinimalResiduals
from mfree.operators.algebra import shifted
from mfree.operators.base import Composite, Operator
from mfree.operators.entry import scope_of
from mfree.operators.probes import is_hermitian, watched
from mfree.preconditioners.plan import Job, Plan
from mfree.solvers.factorised import Price, SparseLU, as_sparse
from mfree.solvers.repeated import EXPECTED_SOLVES, RepeatedSolves


class _Refinement(Recurrence):
    """Iterative refinement, for a preconditioner that is an inverse but for rounding."""

    def step(self) -> None:
        self.x = self.preconditioner.times(self.r)
        self.squares = np.zeros(self.r.shape[1])  # the round's true residual is the judge


def _fixed_plan(factor: Operator, job: Job) -> Plan:
    return Plan(factor)


class _RefinedSolves(RepeatedSolves):
    """One solve with the factors is nearly always enough, and then costs one product to check."""

    def __init__(
        self, A: Operator, factor: Operator, memory: float, rng: Any, rtol: float | None
    ) -> None:
        super().__init__(A, [_Refinement], memory, rng, partial(_fixed_plan, factor), rtol=rtol)
        self._factor, self._tolerance = factor, Monitor("Inverse", rtol=rtol).relative_tolerance

    def _apply(self, x: Block, out: Block) -> None:
        space = self.domain
        with np.errstate(over="ignore"):
            self._factor.apply(x, out)
        misfit = self._A.times(out)
        space.update(misfit, -1, x, 1)
        if not (space.norms(misfit) <= self._tolerance(x.dtype) * space.norms(x)).all():
            super()._apply(x, out)


def _factorised(A: Operator, kind: str, memory: float) -> SparseLU | None:
    """The LU factors of a sparse A, if they fit, and cost less than iterating where that can."""
    if (matrix := as_sparse(A)) is None:
        return None
    price = Price.of(matrix, kind != "general")
    iterating = (30 + 5 * price.diameter) * (2 * A.cost(1) + 2e6)
    is_cheaper = price.cost / EXPECTED_SOLVES + 200 * price.entries < iterating
    is_best = (is_cheaper or kind == "general") and price.fits(memory, A.dtype)
    return SparseLU(A.domain, matrix, kind) if is_best else None


def definite_inverse(A: Operator, memory: float, rng: np.random.Generator) -> Operator:
    """The inverse of a positive definite A, as accurate as rounding allows."""
    factor = _factorised(A, "definite", memory)
    if factor is not None and not factor.is_definite():
        raise NotDefiniteError("A is not positive definite")
    limits: Any = {"rtol": 4 * float(np.finfo(A.dtype).eps), "check": False}
    return factor or RepeatedSolves(A, [ConjugateGradients], memory, rng, **limits)


class Inverse(Composite):
    """The operator `(A + shift·I)⁻¹`, for time stepping, posterior covariances and the like.

    `A` must be Hermitian, or sparse. A sparse matrix is factorised where that is cheaper than
    iterating and fits in `memory`. Each product meets `rtol`, as in `solve`, or raises.
    """

    def __init__(
        self,
        A: Any,
        *,
        shift: float = 0,
        rtol: float | None = None,
        memory: float | None = None,
        rng: Any = None,
    ) -> None:
        options: dict[str, Any] = {"shift": shift, "rtol": rtol, "memory": memory, "rng": rng}
        with scope_of(A, options):
            self._set_up(A, **options)

    def _set_up(self, A: Any, shift: Any, rtol: Any, memory: Any, rng: Any) -> None:
        rtol, memory = check_tolerance(rtol, "rtol"), memory_limits.allowance(memory)
        monitor = Monitor("Inverse", rtol=rtol, progress=False)
        given = watched(A, monitor, square=True).operator
        self.operator = whole = shifted(given, check_real(shift, "shift"), given.domain)
        super().__init__(whole.domain, whole.codomain, whole)
        self.hermitian, self.semidefinite = is_hermitian(whole, monitor), whole.semidefinite
        self._factor = _factorised(whole, "hermitian" if self.hermitian else "general", memory)
        self._forward: Operator
        if self._factor is not None:
            self._forward, self._backward = (
                _RefinedSolves(A, factor, memory, as_generator(rng), rtol)
                for A, factor in ((whole, self._factor), (whole.H, self._factor.H))
            )
        elif self.hermitian:
            methods = [ConjugateGradients, MinimalResiduals]
            self._forward = RepeatedSolves(whole, methods, memory, as_generator(rng), rtol=rtol)
        else:
            raise ValueError(
                "Inverse needs a Hermitian A, or a sparse one whose factors fit in memory"
            )

    def _apply(self, x: Block, out: Block) -> None:
        self._forward.apply(x, out)

    def _apply_adjoint(self, x: Block, out: Block) -> None:
        self._backward.apply(x, out)

    def cost(self, columns: float) -> float:
        return self._forward.cost(columns)
