"""From the user's `preconditioner=` to a plan."""

from typing import Any

import numpy as np

from mfree.core.checks import check_choice
from mfree.lowrank.nystrom import Nystrom
from mfree.operators.convert import operator_on
from mfree.operators.terms import Terms
from mfree.preconditioners.kernel_plan import KernelPlan
from mfree.preconditioners.lowrank_plan import LowRankPlan
from mfree.preconditioners.plan import AutomaticPlan, Job, PerShift, Plan
from mfree.preconditioners.sparse_plan import SparsePlan


class _Parametrised(Plan):
    """A fixed kind of preconditioner, which is built for each shift."""

    def __init__(self, build: Any) -> None:
        super().__init__(build(0.0))
        self._build = build

    def for_shift(self, shift: float) -> Any:
        return self._build(shift)

    def for_shifts(self, shifts: np.ndarray) -> Any:
        return PerShift(shifts, self._build)


def make_plan(choice: Any, job: Job, shifts: int = 1) -> Plan:
    """The plan for a job whose columns have so many distinct shifts."""
    A, space = job.A, job.A.domain
    if choice is None:
        return Plan()
    if isinstance(choice, str):
        if check_choice(choice, "preconditioner", ["auto", "jacobi"]) == "auto":
            return _automatic(job, shifts)
        if A.known_diagonal() is None:
            raise ValueError('preconditioner="jacobi" needs the diagonal, and A does not know it')
        return _Parametrised(lambda more: job.jacobi(more))

    given = operator_on(space, choice, job.dtype, "preconditioner")
    if given.shape != A.shape:
        raise ValueError(f"preconditioner has shape {given.shape}, but A needs {A.shape}")
    if given.dtype.kind == "c" and job.dtype.kind != "c":
        raise TypeError("preconditioner is complex, but the system is real")
    if isinstance(given, Nystrom):
        shift = max(Terms.of(A).least_shift(), 0)
        return _Parametrised(lambda more: given.preconditioner(shift + more))
    return Plan(given)


def _automatic(job: Job, shifts: int) -> Plan:
    terms = Terms.of(job.A)
    if not terms.others:
        return AutomaticPlan(job, terms)
    structures = [part.local() for _, part in terms.others]
    if all(structures) and not job.keeps_range:
        if all(structure.is_sparse for structure in structures):
            return SparsePlan(job, terms, shifts)
        if not structures[0].is_sparse and job.own_dtype.kind != "c":
            return KernelPlan(job, terms, shifts)
    if all(part.is_sparse for _, part in terms.others):
        return AutomaticPlan(job, terms)  # on a device or a cluster; low rank would not help
    return LowRankPlan(job, terms, shifts)
