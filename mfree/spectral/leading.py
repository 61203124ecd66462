"""A Nyström factor as the start, and as the preconditioner, of a search for the largest values."""

import numpy as np

from mfree.backends.space import Block
from mfree.krylov.davidson import Request
from mfree.lowrank.factor import Factor
from mfree.lowrank.sketches import PivotedSketch, cheapest_sketch
from mfree.operators.base import Composite, Operator
from mfree.spectral.problem import Problem

# A spectrum that falls by less than this over the sketch's first columns is left to Lanczos.
_DECAY = 0.3


class LeadingSketch:
    def __init__(self, factor: Factor, width: int) -> None:
        self._factor, self.width = factor, min(width, factor.rank)
        values, rotation = np.linalg.eigh(factor.gram())
        self._values, self._rotation = values[::-1], np.ascontiguousarray(rotation[:, ::-1])

    @classmethod
    def where_it_pays(cls, problem: Problem, A: Operator) -> "LeadingSketch | None":
        """That is for a semidefinite A whose columns are cheap and whose spectrum falls."""
        n, k, effort, width = A.shape[1], problem.k, problem.effort, problem.tracked
        if (
            not A.semidefinite
            or 8 * width > n
            or cheapest_sketch(A, 4 * width) is not PivotedSketch
        ):
            return None

        def cost(rank: int) -> float:
            return rank * (2 * A.column_cost() + 900 * n) + 3 * n * rank**2 + 20 * rank**3

        rival, step = effort.lanczos(k, effort.width(k)), effort.step(2 * width, width)
        affordable = int(min(n / 2, problem.memory / (4 * n * A.dtype.itemsize)))
        if cost(2 * width) + 3 * step > rival or 2 * width > affordable:
            return None
        sketch = PivotedSketch(factor := Factor(A, A.dtype, affordable), problem.rng)
        sketch.grow_to(2 * width)
        if factor.rank < k or factor.level() > _DECAY * factor.level(width // 2):
            return None
        # A step gains about the factor by which the remainder lies below the k-th value.
        while not sketch.is_complete and cost(rank := sketch.size * 5 // 4) < step:
            if rank > affordable or factor.level() < problem.target.rtol / 100 * factor.level(k):
                break
            sketch.grow_to(rank)
        return cls(factor, width)

    def first_block(self) -> tuple[Block, str]:
        factor = self._factor
        block = factor.space.combination(factor.columns, self._rotation[:, : self.width])
        return block, f"a Nyström start at rank {factor.rank}"

    def resolve(self, block: Block, shifts: np.ndarray, first: int) -> None:
        """Multiply column j by `(I − Â / shifts[j])⁻¹`, without Â's first eigenpairs."""
        space, columns = self._factor.space, self._factor.columns
        rotation = self._rotation[:, first:]
        gaps = np.maximum(shifts - self._values[first:, None], 1e-3 * np.abs(shifts) + 1e-300)
        along = rotation.conj().T @ space.inner(columns, block)
        space.combine(columns, rotation @ (along / gaps), block, 1, 1)

    def __call__(self, request: Request) -> Block:
        self.resolve(request.residuals, request.own, self.width)
        return request.residuals

    def for_check(self, level: float, deflated: int) -> Operator:
        return _Resolvent(self._factor.A, self, level, deflated)

    def describe(self) -> str:
        return "that factor as the preconditioner"


class _Resolvent(Composite):
    def __init__(self, A: Operator, sketch: LeadingSketch, shift: float, first: int) -> None:
        super().__init__(A.domain, A.domain, A)
        self._sketch, self._arguments = sketch, (np.array([shift]), first)

    def _apply(self, x: Block, out: Block) -> None:
        self.domain.assign(out, x)
        self._sketch.resolve(out, *self._arguments)
