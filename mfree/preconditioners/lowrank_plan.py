"""Choosing the rank of a Nyström preconditioner by cost.

With E the remainder and μ the least eigenvalue of the system, CG behaves as if the condition number
were `1 + level(E)/μ`. The level falls with the rank at a rate that the last columns show.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from mfree.core.costs import PER_CALL, matmul_cost
from mfree.core.errors import NotDefiniteError
from mfree.lowrank.factor import Factor
from mfree.lowrank.sketches import GaussianSketch, Sketch, cheapest_sketch
from mfree.lowrank.woodbury import Woodbury, WoodburyPath, rounding_floor
from mfree.operators.base import Operator
from mfree.operators.terms import Terms
from mfree.operators.views import Counted
from mfree.preconditioners.direct_plan import DirectPlan
from mfree.preconditioners.jacobi import Jacobi
from mfree.preconditioners.plan import Job, Outlook


def _nystrom(factor: Factor, rest: Terms, more: float) -> Woodbury:
    space, terms, name = rest.space, rest.shifted(more), f"Nyström rank {factor.rank}"
    if terms.rows is None:
        return Woodbury(space, factor.columns, terms.shift, name, gram=factor.gram())
    return Woodbury(space, factor.columns, Jacobi(space, terms.diagonal_part(factor.dtype)), name)


class LowRankPlan(DirectPlan):
    _PILOT = 32

    def __init__(self, job: Job, terms: Terms, shifts: int = 1) -> None:
        super().__init__(job, terms, shifts)
        self._rest = Counted(terms.rest(), job.monitor)
        self._n = n = terms.space.size
        self._kind = cheapest_sketch(self._rest, min(n, 128))
        # The factor, two square matrices of its order, and the blocks that are being absorbed.
        numbers = job.memory / job.own_dtype.itemsize
        affordable = (math.sqrt(n * n + 12 * numbers) - n) / 6
        self._capacity = int(min(n, max(affordable / 3, affordable - 800)))
        self._sketch: Sketch | None = None
        self._is_hopeless = False
        self._keep_to_budget()
        self._least = max(terms.least_shift(), 0)  # what the model takes for μ
        self._level = math.inf  # of what the present preconditioner leaves
        if len(terms.others) == 1 and not self._has_inverse:
            self._try_known_factor(*terms.others[0])

    def _try_known_factor(self, scale: float, part: Operator) -> None:
        """A low-rank matrix is its own Nyström approximation."""
        job, given = self.job, part.known_factor()
        if given is None or scale <= 0 or (rank := given.shape[1]) > self._capacity:
            return
        if 2 * self._n * rank**2 + rank**3 > 2 * self._FEW_ITERATIONS * job.iteration_cost():
            return
        factor = Factor(self._rest, job.own_dtype, rank)
        factor.append(given, np.full(rank, math.sqrt(scale)))
        total = float(np.square(factor.space.norms(factor.columns)).sum())
        if self.terms.least_shift() > rounding_floor(total, factor.dtype):
            self._has_inverse = self._adopt(partial(_nystrom, factor, self.terms))

    def _keep_to_budget(self) -> None:
        """A Gaussian sketch may take half of the products that some steps would leave."""
        job = self.job
        if self._kind is GaussianSketch:
            spare = max(job.monitor.budget - job.monitor.products - 8 * job.columns, 0)
            self._capacity = int(min(self._capacity, self._rank + spare / 2))
        self._is_hopeless |= self._capacity < min(self._n, 16)

    # Predictions

    def _setup_cost(self, rank: float) -> float:
        """Of growing the factor to that rank, and making a preconditioner of it."""
        now, scale = self._rank, self.job.own_dtype.itemsize / 8
        if self._kind is GaussianSketch:
            drawing, passes = self._rest.cost(rank - now) + 600 * self._n * (rank - now), 3.5
        else:
            drawing, passes = (rank - now) * (1.5 * self._rest.column_cost() + 900 * self._n), 2.3
        algebra = passes * self._n * (rank**2 - now**2) + rank**3
        return drawing + algebra * scale + 200 * PER_CALL * (1 + (rank - now) / 30)

    @property
    def _rank(self) -> int:
        return self._sketch.factor.rank if self._sketch else 0

    def _solve_cost(self, rank: float, level: float) -> float:
        job = self.job
        applying = 2 * matmul_cost(self._n, int(rank), job.columns, job.dtype.itemsize)
        least = max(self._least, self._floor())
        return job.iterations(1 + level / least) * job.iteration_cost(applying)

    def _floor(self) -> float:
        assert self._sketch is not None
        factor = self._sketch.factor
        # Pivoted columns each hold only a share of the largest eigenvalue.
        largest = factor.squares[:4].sum()
        if self.job.keeps_range:  # rounding errors reach the null space, magnified by 1/floor
            return largest * float(np.finfo(factor.dtype).eps) ** 0.25 or 1.0
        return rounding_floor(largest, factor.dtype) or 1.0

    def _best_rank(self, budget: float, optimism: float = 1.0) -> tuple[int, float]:
        """The rank with the least predicted cost from here, within a budget for set-up."""
        assert self._sketch is not None
        factor, rank = self._sketch.factor, self._rank
        level = factor.level()
        if self._sketch.is_complete:
            return rank, self._solve_cost(rank, 0)
        decay = optimism * max(math.log2(factor.level(rank // 2) / level), 0)
        costs = {rank: self._solve_cost(rank, level)}
        for growth in 1.25 ** np.arange(1, 20):
            size = min(int(rank * growth), self._capacity)
            if size > rank and (setup := self._setup_cost(size)) <= budget:
                left = level * (rank / size) ** decay * (1 - size / self._n)
                costs[size] = setup + self._solve_cost(size, left)
        best = min(costs, key=costs.__getitem__)
        return best, costs[best]

    # Actions

    def _grow(self, rank: int) -> None:
        rank = min(rank, self._capacity)
        if self._sketch is None:
            factor = Factor(self._rest, self.job.own_dtype, self._capacity)
            self._sketch = self._kind(factor, self.job.rng)
        self._built += self._setup_cost(rank)
        self._sketch.grow_to(self._sketch.size + rank - self._rank)
        self._sketch.is_complete |= self._sketch.size >= self._n
        self.job.monitor.show(f"Nyström rank {self._rank}")

    def _grow_while_it_pays(self, budget: float, rival: float) -> float:
        """Grow while the predicted cost from here beats a rival's. Returns that cost."""
        while True:
            now = self._rank
            rank, cost = self._best_rank(budget)
            if cost >= rival or rank == now:
                return cost
            rank = min(rank, 2 * now)
            budget -= self._setup_cost(rank)
            self._grow(rank)
            if self._rank == now:
                return self._best_rank(0)[1]

    def _base(self) -> float:
        """What stands in for the remainder, beside the shift."""
        assert self._sketch is not None
        factor, shift = self._sketch.factor, max(self.terms.least_shift(), 0)
        # A complete factor leaves nothing; but with no shift either, only the null space is left,
        # and that must not be magnified.
        level = 0 if self._sketch.is_complete and shift else factor.level() / 4
        return max(level + shift, self._floor()) - self.terms.least_shift()

    def _adopt_nystrom(self) -> bool:
        assert self._sketch is not None
        self._level = 0 if self._sketch.is_complete else self._sketch.factor.level()
        return self._adopt(partial(_nystrom, self._sketch.factor, self.terms.shifted(self._base())))

    def improve(self, outlook: Outlook) -> bool:
        if super().improve(outlook):
            return True
        self._keep_to_budget()
        try:
            return not (self._is_hopeless or self._has_inverse) and self._improve(outlook)
        except NotDefiniteError:  # only the shifted operator has to be definite
            self._is_hopeless = True
            return False

    def _improve(self, outlook: Outlook) -> bool:
        each, remaining = self._iteration_cost(), self._remaining_cost(outlook)
        # An iteration explores one direction for each column. Unless a sketch does that for much
        # less, CG is the better way to find the large eigenvalues.
        if self._sketch is None:
            pilot = self._setup_cost(self._PILOT)
            if self._kind is GaussianSketch and self._rest.cost(32) / 32 > each / 3:
                self._is_hopeless = True
            # Where the algebra makes it no cheaper, it is tried only once it would waste little.
            is_dear = self._kind is GaussianSketch and pilot / self._PILOT > each / 3
            if is_dear and 16 * pilot > outlook.done * each:
                return False
            # No preconditioner saves much of a solve that has few iterations left.
            if self._is_hopeless or pilot > remaining / (4 if outlook.remaining > 60 else 40):
                return False
            self._grow(self._PILOT)
        assert self._sketch is not None
        if not self._rank:
            self._is_hopeless = True
            return False
        self._calibrate(outlook)
        cost = self._grow_while_it_pays(remaining, remaining * 0.7)
        is_new = self._rank > getattr(self.preconditioner, "rank", 0)
        return is_new and cost < remaining * 0.7 and self._adopt_nystrom()

    def _calibrate(self, outlook: Outlook) -> None:
        """Infer μ from the iterations that the present level takes. The shift is only its floor."""
        assert self._sketch is not None
        level = self._sketch.factor.squares.max() if self._level == math.inf else self._level
        condition = ((outlook.done + outlook.remaining) / self.job.iterations(1)) ** 2
        self._least = max(self.terms.least_shift(), level / max(condition, 1))

    def for_shifts(self, shifts: np.ndarray) -> Any:
        if getattr(self._build, "func", None) is not _nystrom or self.terms.rows is not None:
            return super().for_shifts(shifts)
        factor, current = self._build.args[0], self.preconditioner
        gram = factor.gram()[: current.rank, : current.rank]
        return WoodburyPath(factor.space, current.basis, gram, current.rest + shifts)
