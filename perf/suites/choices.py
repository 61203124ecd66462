"""The automatic preconditioner of a kernel solve beside mfree's own hand-picked ones."""

import contextlib
import sys
import time

import mfree
from mfree.backends.cpu.threads import serial_blas
from mfree.core.checks import as_generator
from mfree.core.memory import allowance
from mfree.core.monitor import Monitor
from mfree.operators.terms import Terms
from mfree.preconditioners.kernel_plan import KernelPlan
from mfree.preconditioners.plan import Job
from perf import inputs
from perf.harness import Deadline, OutOfTime
from perf.suites.solves import GRID, kernel_cases, our_kernel_solve

# A Nyström rank, and a rung of the ladder of Vecchia factors or None. Each line grows dearer.
_SETTINGS = [
    [(rank, None) for rank in (500, 1000, 2000, 3000, 4500)],
    [(256, rung) for rung in range(5)],
    [(1024, rung) for rung in (2, 3)],
]


class _Picked(KernelPlan):
    def __init__(self, job, rank, rung):
        self._picked = rank, rung
        super().__init__(job, Terms.of(job.A))

    def _start(self):
        rank, rung = self._picked
        self._grow(rank)
        if rung is None:
            self._adopt_nystrom()
        else:
            self._adopt_vecchia(rung)

    def _rank_beside(self, rung):
        return self._rank

    def improve(self, outlook):
        return False


def hand_picked(name, kind, shift, data, n=15_000):
    X, y, lengthscale = inputs.table(data, name, n)
    kernel = {"kind": kind, "lengthscale": lengthscale}
    row, is_right = our_kernel_solve(X, y, shift, kernel)
    best, choice = row.seconds, "none was faster"
    for line in _SETTINGS:
        for setting in line:
            start, deadline = time.perf_counter(), Deadline(best)
            A = mfree.Kernel(X, **kernel) + shift * mfree.Identity(n)
            job = Job(A, A.dtype, 1, 1e-6, allowance(None), as_generator(None), Monitor("solve"))
            with serial_blas:
                plan = _Picked(job, *setting)
            setup = time.perf_counter() - start
            with contextlib.suppress(OutOfTime):
                solution = mfree.solve(A, y, preconditioner=plan, rtol=1e-6, callback=deadline)
                if (seconds := time.perf_counter() - start) < best and is_right(solution.x):
                    best, choice = seconds, plan.describe()
            print(f"  {setting}: set-up {setup:.2f} s, best {best:.2f} s", file=sys.stderr)
            if setup > best / 2:  # the next one's set-up alone would take about as long as the best
                break
    row.peers["best by hand"] = best
    row.note = f"by hand: {choice}"
    return row


SUITES = {"kernel-choice": (kernel_cases(hand_picked, GRID), {"Ratio": ["best by hand"]})}
