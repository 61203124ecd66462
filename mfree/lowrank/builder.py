"""From a sketch to eigenpairs of a given rank or accuracy, and their error."""

import math
from typing import Any

import numpy as np
import scipy.linalg
import scipy.special

from mfree.backends.space import Block
from mfree.core import memory
from mfree.core.monitor import Monitor
from mfree.krylov.orthogonal import orthonormalize
from mfree.lowrank.factor import Factor, not_semidefinite
from mfree.lowrank.sketches import Sketch
from mfree.operators.base import Operator
from mfree.operators.views import Counted

_PROBES, _POWER = 6, 4
# With probability 0.9999, the probes hold at least this squared weight of any one direction.
_LEAST_WEIGHT = float(scipy.special.chdtri(_PROBES, 0.9999))
_COPIES = 3  # the factor, the eigenvectors, and the blocks that are being absorbed


def remainder_bound(A: Operator, basis: Block, weights: Any, rng: np.random.Generator) -> float:
    """A likely upper bound on ‖E‖₂, for E = A − B diag(weights) Bᴴ.

    With v its leading eigenvector, ‖E^q Ω‖ ≥ ‖E‖^q ‖vᴴΩ‖, and the last factor is rarely small.
    """
    space, eps = A.domain, float(np.finfo(basis.dtype).eps)
    block = space.random(_PROBES, basis.dtype, rng)
    size = np.hypot.reduce(space.norms(block))
    bound = (size / math.sqrt(_LEAST_WEIGHT)) ** (1 / _POWER)
    for _ in range(_POWER):
        space.scale(block, 1 / size)
        image = A.times(block)
        scale = max(space.norms(image).max(), np.max(weights, initial=0))
        space.combine(basis, weights[:, None] * space.inner(basis, block), image, -1, 1)
        if (curvature := space.dots(block, image).min()) < -(eps ** (1 / 3)) * scale:
            raise not_semidefinite(curvature)
        block, size = image, np.hypot.reduce(space.norms(image))
        if size == 0:
            return 0.0
        bound *= size ** (1 / _POWER)
    return float(bound + 4 * eps * scale)


class Builder:
    """Holds every eigenpair of a sketch, the oversampled ones too, so that it can be continued."""

    def __init__(
        self,
        A: Counted,
        kind: type[Sketch],
        oversample: int,
        rng: np.random.Generator,
        monitor: Monitor,
        memory_cap: float | None,
    ) -> None:
        self.A, self.kind, self.oversample, self.monitor = A, kind, oversample, monitor
        self._rng, self._memory = rng, memory_cap
        self._probe_seed = int(rng.integers(1 << 63))
        self.basis, self.values = A.domain.basis(0, A.dtype), np.zeros(0)
        self.size, self._nu = 0, 0.0
        self._draws = kind.draws
        self._remainder: float | None = None

    def continued(self) -> "Builder":
        monitor = Monitor("nystrom")
        monitor.products = self.monitor.products
        rng = np.random.default_rng([self._probe_seed, 1])
        A = Counted(self.A.operator, monitor)
        other = Builder(A, self.kind, self.oversample, rng, monitor, self._memory)
        other.basis, other.values = self.basis, self.values
        other.size, other._nu, other._draws = self.size, self._nu, self._draws
        return other

    def remainder(self) -> float:
        """The error of all the eigenpairs together."""
        if self._remainder is None:
            rng = np.random.default_rng(self._probe_seed)
            self._remainder = remainder_bound(self.A, self.basis, self.values, rng)
        return self._remainder

    def _bytes_per_column(self) -> int:
        return _COPIES * self.A.shape[0] * self.A.dtype.itemsize

    def _sketch(self, capacity: int) -> Sketch:
        factor = Factor(self.A, self.A.dtype, max(capacity, self.size))
        count = np.count_nonzero(self.values)
        factor.append(self.basis[:, :count], np.sqrt(self.values[:count] + self._nu))
        factor.nu = self._nu
        sketch = self.kind(factor, self._rng)
        sketch.size, sketch.draws = self.size, self._draws
        return sketch

    def reach_rank(self, rank: int) -> int:
        """Sketch for that rank, or for n if that is less, and return which it was."""
        n = self.A.shape[0]
        rank, size = min(rank, n), min(rank + self.oversample, n)
        memory.require(size * self._bytes_per_column(), f"a sketch of {size} columns", self._memory)
        sketch = self._sketch(size)
        sketch.grow_to(size, self.monitor)
        self._decompose(sketch, rank)
        return rank

    def reach_tolerance(self, rtol: float, most: int | None) -> tuple[int, bool]:
        """The least rank whose error is within the tolerance, and whether there is one."""
        n, allowed = self.A.shape[0], int(memory.allowance(self._memory) / self._bytes_per_column())
        capacity = min(n, max(allowed, 1), n if most is None else most + self.oversample)
        sketch = self._sketch(capacity)
        factor, slack = sketch.factor, 1.0
        while True:
            sketch.grow_to(max(16, sketch.size * 3 // 2), self.monitor)
            if sketch.is_complete or sketch.size >= capacity or self.monitor.stopped:
                self._remainder = None
                break
            # The newest columns hint at the remainder's size, so probes can wait until the end.
            goal = rtol * factor.squares.max(initial=0)
            if factor.level() * slack <= goal / 2:
                ones = np.ones(factor.rank)
                self._remainder = remainder_bound(self.A, factor.columns, ones, self._rng)
                self._remainder += factor.nu
                if self._remainder <= goal * 3 / 4:
                    break
                slack = self._remainder / max(factor.level(), factor.nu) / 2
        self._decompose(sketch, 1)
        spare = rtol * self.values[0] - self.remainder()
        rank = max(1, int(np.count_nonzero(self.values > max(spare, 0))))
        return min(rank, most or n), bool(spare >= 0 and rank <= (most or n))

    def _decompose(self, sketch: Sketch, at_least: int) -> None:
        """The eigenpairs of F Fᴴ − νI in descending order, made up with zeros to a number."""
        factor, space = sketch.factor, sketch.space
        squares, rotation = np.linalg.eigh(factor.gram())
        noise = 2 * np.finfo(factor.dtype).eps * squares.max(initial=0)
        kept = np.flatnonzero(squares > max(factor.nu, noise))[::-1]
        count, total = len(kept), max(len(kept), at_least)
        self.basis, self.values = space.basis(total, factor.dtype), np.zeros(total)
        rough = self.basis[:, :count]
        space.combine(factor.columns, rotation[:, kept] / np.sqrt(squares[kept]), rough)
        # Going through FᴴF costs the small pairs their orthogonality. A Cholesky pass in descending
        # order restores it, and leaves the large ones as they are.
        root, failed_at = scipy.linalg.get_lapack_funcs("potrf", [rotation])(space.gram(rough))
        if count := failed_at - 1 if failed_at else count:
            inverse = scipy.linalg.solve_triangular(root[:count, :count], np.eye(count))
            space.rotate(rough[:, :count], inverse)
        self.values[:count] = squares[kept[:count]] - factor.nu
        if count < total:
            filler = space.random(total - count, factor.dtype, self._rng)
            filler = orthonormalize(space, filler, self._rng, self.basis[:, :count])[0]
            space.assign(self.basis[:, count:], filler)
        self.size, self._nu, self._draws = sketch.size, factor.nu, sketch.draws
