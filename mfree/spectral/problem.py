"""What `eigh` and `svd` share: search, verify, look for what was missed, or else use LAPACK."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mfree.backends.space import Block
from mfree.core import memory as memory_limits
from mfree.core.costs import PER_CALL
from mfree.core.monitor import Monitor
from mfree.krylov.subspace import Ritz, Subspace
from mfree.operators.base import Operator
from mfree.operators.views import Counted
from mfree.spectral.bounds import Evidence
from mfree.spectral.certify import certify
from mfree.spectral.effort import Effort
from mfree.spectral.pairs import Found, Pairs
from mfree.spectral.search import converge
from mfree.spectral.target import Target

# How often a level below the ceiling may fail although nothing had been missed.
_BOLD_TRIES = 3
_SEARCH_OVERHEAD = 800 * PER_CALL  # of starting, and of preparing the check


@dataclass(frozen=True)
class Method:
    name: str
    subspace: Callable[[Block], Subspace]  # from a starting block
    width: int


class _Overspent(Exception):
    """The search has cost as much as forming the matrix would."""


class Problem(ABC):
    """`M` is the Hermitian operator whose eigenvectors are sought: A, or AᴴA."""

    _PRODUCTS_EACH = 1  # of A, in one of M
    excluded: Block | None = None  # orthonormal vectors that are kept out of the search
    corrector: Any = None  # of Davidson's method, if that is used
    may_form = True

    def __init__(
        self, M: Operator, target: Target, monitor: Monitor, rng: np.random.Generator, memory: Any
    ) -> None:
        self.M, self.space, self.dtype = M, M.domain, M.dtype
        self.target, self.monitor, self.rng = target, monitor, rng
        self._given_memory, self.memory = memory, memory_limits.allowance(memory)
        self.effort = Effort(M, self.space.size, self.memory)
        self.k = target.k if target.cutoff is None else min(target.k, 16)  # as far as is known
        self.dimension = self.space.size  # of the space that is searched
        self.double_size = np.promote_types(self.dtype, np.float64).itemsize
        self._width = 1
        self._has_own_limit = monitor.maxiter < math.inf
        monitor.default_maxiter(10 * self.space.size + 1000)

    # What a subclass defines

    @abstractmethod
    def _methods(self, has_start: bool) -> list[Method]:
        """Each takes over from the last, if that one's recomputed residuals miss their goals."""

    @abstractmethod
    def _extract(self, subspace: Subspace, ritz: Ritz, k: int) -> Pairs: ...

    @abstractmethod
    def _forming_price(self) -> tuple[float, float]:
        """The cost and the bytes of `_by_lapack`."""

    @abstractmethod
    def _by_lapack(self) -> tuple[Pairs, np.ndarray]:
        """The wanted pairs, and the ranked values: all, or else those and the next."""

    def _first_block(self, width: int) -> tuple[Block, str]:
        width = width if self.target.is_outer or width == 1 else self.tracked
        return self.space.random(width, self.dtype, self.rng), "a random start"

    def in_model(self, value: float) -> float:
        """The eigenvalue of M for a value."""
        return value

    def note_extreme(self, eigenvalue: float) -> None:
        """Hear of a large Ritz value of M."""
        self.target.norm = max(self.target.norm, eigenvalue)

    def note_lowest(self, eigenvalue: float) -> None:  # noqa: B027
        """Hear of the least one."""

    def counted(self, operator: Operator) -> Operator:
        """One whose products count as those of M."""
        return Counted(operator, self.monitor, self._PRODUCTS_EACH)

    def model_for_check(self, pairs: Pairs, ceiling: float) -> Operator:
        """M, or a form of it that is more accurate outside the pairs."""
        return self.M

    # The search

    @property
    def tracked(self) -> int:
        """How many Ritz vectors Davidson's method follows."""
        return min(self.k + 3 + self.k // 16, self.dimension)

    def spent(self) -> float:
        return self.effort.spent(self.monitor, self.k, self._width, self._PRODUCTS_EACH)

    def basis_bytes(self) -> float:
        vectors = min(self.space.size, 4 * self.k + self.effort.margin(self.k, self._width))
        return (sum(self.M.shape) + 6 * vectors) * vectors * self.dtype.itemsize

    @cached_property
    def _forming_cost(self) -> float:
        cost, size = self._forming_price()
        return cost if self.may_form and size <= self.memory else math.inf

    @property
    def _is_formable(self) -> bool:
        """Whether LAPACK is a reasonable last resort for a search that has stalled."""
        return self._forming_cost < max(30 * self.spent(), 1e12)

    def goes_on(self, residual: float | None = None) -> bool:
        """Note a step, and say whether there may be another."""
        monitor = self.monitor
        monitor.record(monitor.history[-1] if residual is None else residual)
        if monitor.exhausted:
            return False
        if len(monitor.history) % 8 == 0 and self.spent() > self._forming_cost:
            raise _Overspent
        return True

    def solve(self, start: Block | None, what: str, *, must_search: bool = False) -> Found:
        k, effort = self.k, self.effort
        is_complete = k == self.dimension and not must_search
        searching = effort.lanczos(k, effort.width(k)) * (1.5 if self.target.is_outer else 5)
        searching += _SEARCH_OVERHEAD
        if is_complete:
            memory_limits.require(self._forming_price()[1], what, self._given_memory)
        if not is_complete and (must_search or searching < self._forming_cost):
            memory_limits.require(self.basis_bytes(), what, self._given_memory)
            with suppress(_Overspent):
                found = self._by_methods(start)
                is_cut_short = self.monitor.stopped or (
                    self._has_own_limit and self.monitor.exhausted
                )
                if self.has_converged(found) or is_cut_short or not self._is_formable:
                    return found
        before = self.monitor.products
        pairs, values = self._by_lapack()
        k = len(pairs.values)
        self.target.note(values)
        rounding = self.rounding(pairs, pairs.errors)
        neighbours = np.append(pairs.values, values[k : 2 * k + 8])
        errors = np.append(pairs.errors, np.zeros(len(neighbours) - k))
        rest = values[len(neighbours) :] if len(values) >= self.dimension else values[-1:]
        level = self.target.merits(rest).max(initial=-math.inf)
        evidence = Evidence(neighbours, errors, k, float(level), rounding)
        reached = max(before, self.monitor.products - k * self._PRODUCTS_EACH)
        return Found(pairs, evidence, "LAPACK on every column", reached)

    def rounding(self, pairs: Pairs, coupling: np.ndarray) -> float:
        """For `Evidence`, given the residuals' parts along the vectors themselves."""
        known = np.linalg.norm(pairs.forward) + np.linalg.norm(coupling)
        target = self.target
        return float(known + 16 * target.eps * target.norm * target.amplification)

    def is_met(self, pairs: Pairs) -> np.ndarray:
        return pairs.residuals <= self.target.goals(pairs.values)

    def has_converged(self, found: Found) -> bool:
        return bool(self.is_met(found.pairs).all() and found.evidence.level < math.inf)

    def _by_methods(self, start: Block | None) -> Found:
        methods = self._methods(start is not None)
        self._width = methods[0].width
        block, origin = (
            self._first_block(self._width) if start is None else (start, "the given start")
        )
        names, width = [], block.shape[1]
        for method in [*methods, methods[-1]]:  # a second run clears the first one's rounding
            names.append(method.name)
            pairs, evidence, reached = self._search(method.subspace(block))
            if self.is_met(pairs).all() or self.monitor.exhausted:
                break
            block = self.space.copy(pairs.right)
        helped = "" if self.corrector is None else f", with {self.corrector.describe()}"
        name = ", then ".join(dict.fromkeys(names))
        return Found(pairs, evidence, f"{name}, from {origin} of width {width}{helped}", reached)

    def _search(self, subspace: Subspace) -> tuple[Pairs, Evidence, int]:
        target, best, setbacks, reached = self.target, -math.inf, 0, 0
        while True:
            ritz, k = converge(subspace, target, self.effort, self.goes_on, self.k)
            self.k, products = k, self.monitor.products
            pairs = self._extract(subspace, ritz, k)
            merits = target.merits(pairs.values)
            is_better = (merits - target.goals(pairs.values)).sum() > best
            # One value that was missed suggests a repeated one, so the next block doubles.
            extra = min(subspace.width, k) - 1 if is_better and best > -math.inf else 0
            setbacks, reached = (0, products) if is_better else (setbacks + 1, reached)
            best = max(best, float(merits.sum()))
            unchecked = Evidence(pairs.values, pairs.errors, k, math.inf, 0.0)
            if self.monitor.exhausted or not self.is_met(pairs).all() or setbacks > 2 * _BOLD_TRIES:
                return pairs, unchecked, reached
            evidence, verdict = certify(self, subspace, ritz, pairs, is_bold=setbacks < _BOLD_TRIES)
            if verdict.missed is None:
                return pairs, evidence if verdict.is_confirmed else unchecked, reached
            if subspace.size > len(evidence.values) + 8 * subspace.width:
                subspace.restart(ritz, len(evidence.values) + 4 * subspace.width)
            subspace.inject(verdict.missed)
            if extra > 0:
                subspace.inject(self.space.random(extra, self.dtype, self.rng))

    def best_merit(self) -> float:
        """What no value at all can exceed."""
        return 0.0 if self.target.which == "near" else math.inf

    def unpreconditioned(self) -> Operator | None:
        """What stands for no preconditioner in this space's inner product."""
        return None

    def failure(self, found: Found) -> str:
        is_met, steps = self.is_met(found.pairs), len(self.monitor.history)
        if not self.monitor.exhausted:
            return "the products of A are too inexact for rtol. Loosen rtol."
        if is_met.all():
            return "the check for missed values was cut short. Raise maxiter, or loosen rtol."
        done = f"{is_met.sum()} of {len(is_met)} values met rtol in {steps} steps"
        return f"{done}. Raise maxiter, or loosen rtol."
