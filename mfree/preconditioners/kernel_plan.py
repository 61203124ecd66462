"""Choosing a preconditioner for a kernel: Nyström alone, or with a Vecchia factor of the rest."""

import math
from typing import Any

import numpy as np

from mfree.core.errors import NotDefiniteError
from mfree.lowrank.woodbury import Woodbury
from mfree.operators.base import Operator
from mfree.operators.terms import Terms
from mfree.preconditioners.inverse_factor import InverseFactor, setup_cost
from mfree.preconditioners.lowrank_plan import LowRankPlan
from mfree.preconditioners.plan import Job, Outlook

# Vecchia factors in rising strength: the size of a group, and its neighbours.
_LADDER = ((32, 96), (64, 256), (128, 512), (256, 1024), (512, 2048), (1024, 4096))
# The first factor may cost as much to build as this many iterations.
_PRICE = 14
# The iterations that it tends to leave for six digits, in up to three dimensions and in more.
_FEW_DIMENSIONS, _MANY_DIMENSIONS = 12, 26


def _inverse_factor(terms: Terms, *arguments: Any) -> Operator:
    if terms.space.place is None:
        return InverseFactor(terms, *arguments)
    from mfree.preconditioners.placed_factor import placed_factor  # loaded only where it is used

    return placed_factor(terms, *arguments)


class KernelPlan(LowRankPlan):
    _PILOT = 128
    _FEW_ITERATIONS = 35  # since any other choice has a set-up too

    def __init__(self, job: Job, terms: Terms, shifts: int = 1) -> None:
        super().__init__(job, terms, shifts)
        self._local = terms.others[0][1].local()
        self._rung = -1  # the strongest so far
        self._has_vecchia, self._adopted_rank = False, 0
        # Rounding a product perturbs K by about eps √n times its largest entry, which the shift
        # must outweigh. In few dimensions there are too few iterations to repay the corrections.
        largest = terms.space.extremes(self._rest.known_diagonal())[1]
        noise = 4 * float(np.finfo(np.float32).eps) * math.sqrt(self._n) * largest
        is_safe = 1e-20 < largest < 1e20 and terms.least_shift() > noise
        self._may_mix = is_safe and job.dtype == np.float64 and self._local.dimension > 3
        # A product costs so much that it is not worth spending any to see whether CG is slow.
        if not self._is_hopeless and not self._has_inverse:
            try:
                self._start()
            except NotDefiniteError:  # a user's function need not be a positive definite one
                self._is_hopeless = True

    @property
    def tolerates_float32(self) -> bool:  # type: ignore[override]
        return self._may_mix and self._has_vecchia and not self._has_inverse

    def _rank_beside(self, rung: int) -> int:
        """Beyond this, more neighbours do more good than more of the Nyström factor."""
        return min(self._rank, max(_LADDER[rung][1] // (2 if self._rung >= 0 else 4), self._PILOT))

    def _nystrom_wins(self, rival: float) -> bool:
        """Grow the factor for as long as it may yet beat a rival of that cost."""
        # A smooth kernel's spectrum falls ever faster, so a cheap doubling may change the verdict.
        while self._best_rank(rival)[1] >= rival:
            before, price = self._rank, self._setup_cost(2 * self._rank)
            is_hopeful = price < rival / 4 and self._best_rank(rival, 1.8)[1] < rival
            if is_hopeful or price < rival / 16:
                self._grow(2 * before)
            if self._rank == before:
                return False
        return self._grow_while_it_pays(rival, rival) < rival

    def _vecchia_cost(self, rung: int) -> float:
        size, neighbours = _LADDER[rung]
        n, rank, job = self._n, self._rank_beside(rung), self.job
        neighbours = min(neighbours, n // 2)
        needed = n * (size + neighbours + 2 * rank) * self._copies + 8 * (size + neighbours) ** 2
        if needed * 8 > job.memory:
            return math.inf
        building = setup_cost(n, size, neighbours, rank) + n * rank * (2 * rank + 8 * neighbours)
        # The factor is built on the host, however fast a device does the rest.
        return (self._local.search_cost() + self._copies * building) * self.terms.space.speed

    def _strongest_rung(self, budget: float) -> int:
        return max((r for r in range(len(_LADDER)) if self._vecchia_cost(r) <= budget), default=-1)

    def _start(self) -> None:
        job, each = self.job, self.job.iteration_cost()
        self._grow(min(self._PILOT, self._n // 8 + 16))
        usual = _FEW_DIMENSIONS if self._local.dimension <= 3 else _MANY_DIMENSIONS
        expected = usual * job.iterations(1) / 8 * each
        rung = self._strongest_rung(max(_PRICE * each, min(self._vecchia_cost(0), expected)))
        if rung < 0:
            self._grow_while_it_pays(2 * expected, math.inf)
        if rung < 0 or self._nystrom_wins(self._vecchia_cost(rung) + expected):
            self._adopt_nystrom()
        else:
            self._adopt_vecchia(rung)

    def _adopt_vecchia(self, rung: int) -> bool:
        assert self._sketch is not None
        self._rung, self._has_vecchia, job, factor = rung, True, self.job, self._sketch.factor
        self._built += self._vecchia_cost(rung)
        groups = self._local.groups(*_LADDER[rung], job.rng)
        columns = factor.columns[:, : self._rank_beside(rung)]
        # The remainder is known only to the rounding error of what was taken from it.
        floor = max(self._floor() + 4 * factor.nu - self.terms.least_shift(), 0)
        raised = self.terms.shifted(floor)

        def build(more: float) -> Operator:
            terms = raised.shifted(more)
            rest = _inverse_factor(terms, groups, job.own_dtype, "Vecchia factor", columns)
            name = f"Nyström rank {columns.shape[1]} with a {rest.description}"
            return Woodbury(terms.space, columns, rest, name)

        return self._adopt(build)

    def _adopt_nystrom(self) -> bool:
        self._has_vecchia, self._adopted_rank = False, self._rank
        return super()._adopt_nystrom()

    def _improve(self, outlook: Outlook) -> bool:
        """Each change is to a higher rank or a higher rung, so the plan cannot go in circles."""
        if not self._has_vecchia and super()._improve(outlook):
            return True
        remaining = self._remaining_cost(outlook)
        whole = min((outlook.done + outlook.remaining) * self._iteration_cost(), 1.2 * remaining)

        # Twice the neighbours take about 0.6 times the iterations; a restart loses those done.
        def cost_with(rung: int) -> float:
            share = 0.6 ** (rung - self._rung) if self._has_vecchia else 0.5
            return self._vecchia_cost(rung) + share * whole

        rungs = range(self._rung + 1, len(_LADDER))
        if not self._has_vecchia:
            rungs = range(max(self._strongest_rung(remaining / 4), rungs.start), rungs.stop)[:1]
        best = min(rungs, key=cost_with, default=None)
        rival = min(remaining * 0.85, math.inf if best is None else cost_with(best))
        # The rate of a slow solve is least certain, so a change of kind must promise much.
        is_better = self._has_vecchia and self._nystrom_wins(rival * 0.6)
        if is_better and self._rank > self._adopted_rank:
            return self._adopt_nystrom()
        return best is not None and rival < remaining * 0.85 and self._adopt_vecchia(best)
