"""Solving with one operator again and again, on a plan that carries over."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mfree.backends.cpu.threads import serial_blas
from mfree.backends.space import Block
from mfree.core.monitor import Monitor
from mfree.operators.base import Composite, Operator
from mfree.operators.views import View
from mfree.preconditioners.choose import make_plan
from mfree.preconditioners.plan import Job, Plan
from mfree.solvers.solver import Solver

# A set-up is chosen to repay itself over about this many solves.
EXPECTED_SOLVES = 32


class RepeatedSolves(Composite):
    """Applies A⁻¹ by the first of `methods` that suits. A is not probed.

    Args:
        plan: Makes the plan for a job. By default it is chosen automatically.
        limits: The tolerance and whatever else `Monitor` takes.
    """

    hermitian = True

    def __init__(
        self,
        A: Operator,
        methods: list[Any],
        memory: float,
        rng: np.random.Generator,
        plan: Callable[[Job], Plan] | None = None,
        **limits: Any,
    ) -> None:
        super().__init__(A.domain, A.codomain, A)
        self._given, self._A = A, View(A, A.codomain, A.domain)
        self._A.hermitian = self._A.trusted = True
        self._methods, self._memory, self._rng, self._limits = methods, memory, rng, limits
        self._make_plan, self.plans = plan, dict[np.dtype, Plan]()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "plans": {}}

    @serial_blas
    def _apply(self, x: Block, out: Block) -> None:
        monitor = Monitor("Inverse", progress=False, **self._limits)
        solver = Solver(self._A, self.domain.export(x), 0, monitor, self._memory, self._rng)
        if x.dtype not in self.plans:
            reduction = max(monitor.relative_tolerance(x.dtype), 1e-16)
            arguments = x.dtype, x.shape[1], reduction, self._memory, self._rng, monitor
            job = Job(self._given, *arguments, may_form=True, repeats=EXPECTED_SOLVES)
            self.plans[x.dtype] = (
                self._make_plan(job) if self._make_plan else make_plan("auto", job)
            )
        solution = solver.run(self._methods, self.plans[x.dtype]).x
        self.plans[x.dtype] = solver.plan
        self.domain.assign(out, self.domain.adopt(solution, "x")[0])

    def cost(self, columns: float) -> float:
        return 30 * self._A.cost(columns)
