"""The function `"inv"` by preconditioned solves, for an A with a proven least eigenvalue μ > 0.

With r the true residual of x, A⁻¹z is within ‖r‖/μ of x, and zᴴA⁻¹z exceeds zᴴx + xᴴr by at most
‖r‖²/μ. So truncation is bounded here, where Lanczos can only estimate it.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mfree.backends.space import Block
from mfree.core.errors import NotDefiniteError
from mfree.estimators.interval import likely_rtol
from mfree.estimators.problem import Problem
from mfree.estimators.sources import Quadratures, Sample, less_multiple, outlying, size_and_rank
from mfree.krylov.cg import Breakdown, ConjugateGradients
from mfree.operators.algebra import shifted
from mfree.preconditioners.choose import make_plan
from mfree.preconditioners.plan import Job, Plan
from mfree.solvers.rounds import Diverged, Rounds
from mfree.solvers.systems import System

# Until a first solve has shown how large the result is, and so how accurate it must be.
_FIRST_RTOL = 0.03
# The products for each column that may follow a limit: a last step and a true residual.
_RESERVE = 3


class _Solved(NamedTuple):
    x: Block
    lengths: np.ndarray  # of x
    misfits: np.ndarray  # the norms of the residuals
    forms: np.ndarray  # zᴴx + xᴴr


class Solves:
    """B is the inverse of A plus each of f's shifts. About `batches` blocks are expected."""

    image_price = 0.0

    def __init__(self, problem: Problem, rng: np.random.Generator, batches: float) -> None:
        self._problem, self._rng, self._batches = problem, rng, batches
        self._space, self._further = problem.A.domain, problem.f.further.ravel()
        self._rtols = np.full(len(self._further), _FIRST_RTOL)  # that each shift last needed
        self._plan: Plan | None = None
        self.depth = 8  # until a solve has shown better

    def describe(self) -> str:
        assert self._plan is not None
        return f"CG with {self._plan.describe()}"

    def _rounds(self, b: Block, more: float) -> Rounds:
        """The least shift, which comes first, chooses the preconditioner."""
        problem, A = self._problem, self._problem.A
        if self._plan is None:
            arguments = b.dtype, b.shape[1], 1e-4, problem.memory, self._rng, problem.monitor
            repeats = self._batches * len(self._further)
            # Where there are batches of probes, there is also an exact route to turn to.
            job = Job(A.operator, *arguments, may_form=self._batches == 1, repeats=repeats)
            self._plan = make_plan("auto", job, len(self._further))
        system = System(A.replaced(shifted(A.operator, more, A.domain)), b, None, 0, 0)
        plan = self._plan.shifted(more) if more else self._plan
        return Rounds(system, plan, problem.monitor, problem.memory)

    def _solve(self, block: Block, index: int, goals: Callable[[_Solved], Any]) -> _Solved:
        """Until the residuals' norms are within the goals that the solution so far sets."""
        space, monitor = self._space, self._problem.monitor
        b = space.copy(block, self._problem.double_dtype(block.dtype))
        rounds = self._rounds(b, float(self._further[index]))
        system, budget = rounds.system, monitor.budget
        system.targets = self._rtols[index] * system.sizes
        monitor.budget -= _RESERVE * b.shape[1]
        try:
            while True:
                rounds.run(ConjugateGradients)
                forms = space.dots(system.b, system.x) + space.dots(system.x, system.r)
                scales, x = system.scales, space.copy(system.x)
                space.scale(x, scales)
                with np.errstate(over="ignore"):  # only for a huge b, whose forms are not wanted
                    forms = forms * scales * scales
                solved = _Solved(x, space.norms(x), system.norms * scales, forms)
                system.targets = np.broadcast_to(goals(solved) / scales, scales.shape)
                if (system.is_met() | rounds.is_stalled).all() or monitor.exhausted:
                    break
                system.targets = 0.8 * system.targets  # since the goals move with the solution
        except (Breakdown, Diverged):
            raise NotDefiniteError(
                "A is not positive definite. If it is a product BᴴB, check B's rmatvec"
            ) from None
        finally:
            monitor.budget = budget
        self._rtols[index] = min(0.8 * (system.targets / system.first_norms).min(), _FIRST_RTOL)
        return solved

    def _noise(self, solved: _Solved) -> np.ndarray:
        """How far rounding may have moved each computed residual."""
        return 4 * np.finfo(solved.x.dtype).eps * self._problem.norm * solved.lengths

    def _note_depth(self, before: int, block: Block) -> None:
        taken = (self._problem.monitor.products - before) / block.shape[1]
        self.depth = math.ceil(taken) + _RESERVE

    def images(
        self, block: Block, allowed: Callable[[np.ndarray], Any]
    ) -> tuple[Block, np.ndarray]:
        """B times a block, and each column's error. `allowed` gives that for the images' norms."""
        least, before = self._problem.bounds.least, self._problem.monitor.products
        solved = self._solve(block, 0, lambda solved: least * allowed(solved.lengths) / 2)
        self._note_depth(before, block)
        errors = (solved.misfits + self._noise(solved)) / least
        errors += np.finfo(block.dtype).eps * solved.lengths
        return self._space.as_block(solved.x, block.dtype), errors

    def _each_shift(
        self, block: Block, allowed: Callable[[Any], Any]
    ) -> Iterator[tuple[int, float, _Solved]]:
        shape, means = self._problem.f.further.shape, np.zeros(len(self._further))

        def goals(solved: _Solved) -> float:
            means[index] = solved.forms.mean()
            share = np.broadcast_to(allowed(means.reshape(shape)), shape).flat[index]
            return math.sqrt(least) * math.sqrt(share)

        for index in np.argsort(self._further).tolist():
            least = self._problem.bounds.least + self._further[index]
            yield index, least, self._solve(block, index, goals)

    def sample(self, block: Block, allowed: Callable[[Any], Any], is_random: bool) -> Sample:
        space, shape = self._space, self._problem.f.further.shape
        before, squares = self._problem.monitor.products, space.dots(block, block).sum()
        forms = np.empty((block.shape[1], len(self._further)))
        errors, sizes, ranks, reaches = np.empty((4, len(self._further)))
        widest = None  # the least shift's images, in which outlying directions show best
        for index, least, solved in self._each_shift(block, allowed):
            excess = solved.misfits / least * solved.misfits / 2
            forms[:, index] = solved.forms + excess
            rounding = self._noise(solved) * solved.lengths
            errors[index] = (excess + rounding + np.finfo(block.dtype).eps * solved.forms).mean()
            images, mean = space.as_block(solved.x, block.dtype), forms[:, index].sum() / squares
            widest = images if widest is None else widest
            centred = less_multiple(space, images, mean, block)
            sizes[index], ranks[index] = size_and_rank(space, centred)
            reaches[index] = max(1 / least - mean, mean)
        self._note_depth(before, block)
        return Sample(
            forms.reshape(-1, *shape),
            errors.reshape(shape),
            forms.mean(axis=0).reshape(shape),
            lambda index: outlying(space, block, widest),
            ranks.reshape(shape),
            (sizes.reshape(shape), reaches.reshape(shape)),
        )


def source_for(problem: Problem, rng: np.random.Generator, batches: float) -> Solves | Quadratures:
    """How blocks of probes are to go through f(A)."""
    is_solved = problem.is_for_preconditioner("inv", likely_rtol(problem.monitor) / 20)
    return Solves(problem, rng, batches) if is_solved else Quadratures(problem)
