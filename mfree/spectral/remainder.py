"""Showing, from a fresh start, that nothing outside some Ritz vectors exceeds a level.

The subspace that found the vectors cannot see a repeated value, or one that its start missed. But
the claim makes a polynomial in the deflated operator positive definite, and CG can test that. It
never shrinks the part of a residual along a direction of negative curvature without meeting such a
direction, and a Gaussian vector has a part of order one along any. So a residual of 1e-4 leaves a
chance of about 1e-4 that the claim is false, whatever the preconditioner.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mfree.backends.space import Block
from mfree.krylov.cg import Breakdown, ConjugateGradients
from mfree.operators.base import Operator

_FAILURE_PROBABILITY = 1e-4
# The share of the gap below the last wanted value that a bold level sets out to establish.
_GAP_SHARE = 0.3


def bold_level(
    merits: np.ndarray, errors: np.ndarray, k: int, ceiling: float, price: Callable[..., np.ndarray]
) -> tuple[int, float]:
    """How many Ritz vectors to deflate, and a level that CG is likely to confirm cheaply.

    Each neighbour that is deflated widens the gap that CG sees, but makes its steps dearer, and its
    residual lowers the level that keeps it under the ceiling. `price` is that of a step.
    """
    beyond = np.isfinite(errors[k:])
    rest, errors = merits[k:][beyond], errors[k:][beyond]
    if not len(rest):
        return k, ceiling
    pulls = np.cumsum(np.append(0, errors**2 / np.maximum(ceiling - rest, 1e-300))[:-1])
    # The residual of an unconverged neighbour hints at how far what it stands for lies above it.
    guesses = np.maximum.accumulate((rest + errors / 2)[::-1])[::-1]
    # Once residuals are as large as the gaps, Ritz values skip eigenvalues, and so fall too fast.
    known = np.append(merits[:k], rest)
    gaps = (known[np.maximum(np.arange(len(rest)) + k - 4, 0)] - rest) / 4
    if len(unresolved := np.flatnonzero(errors > gaps / 2)):
        first = unresolved[0]
        falls = gaps[first] * np.log(np.arange(1, len(rest) - first + 1))
        guesses[first:] = np.maximum(guesses[first:], rest[first] - falls)
    wished = merits[k - 1] - _GAP_SHARE * (merits[k - 1] - guesses)
    levels = np.minimum(ceiling - 2 * pulls, wished)
    # A gap that is small beside the tolerance costs more to establish than it is worth.
    levels = np.where(levels - guesses > (ceiling - guesses) / 8, levels, ceiling - 2 * pulls)
    margins = levels - guesses
    if not (margins > 0).any():
        return k, ceiling
    costs = price(k + np.arange(len(rest))) / np.sqrt(np.where(margins > 0, margins, 1e-300))
    best = int(costs.argmin())
    return k + best, float(levels[best])


class Deflated(Operator):
    """`sign · Π (M − root₁) Π (M − root₂) …`, where Π projects out orthonormal vectors."""

    hermitian = True

    def __init__(self, M: Operator, vectors: Block, roots: list[float], sign: float = 1.0) -> None:
        super().__init__(M.domain, M.domain, vectors.dtype)
        self._M, self._vectors, self._roots, self._sign = M, vectors, roots, sign

    def _apply(self, x: Block, out: Block) -> None:
        space, sign = self.domain, self._sign
        for index, root in enumerate(self._roots):
            x, sign = (space.copy(out), 1.0) if index else (x, sign)
            self._M.apply(x, out)
            if root or sign != 1:
                space.update(out, sign, x, -sign * root)
            space.project_out(self._vectors, out)

    def start(self, rng: np.random.Generator) -> Block:
        start = self.domain.random(1, self.dtype, rng)
        for _ in range(2):
            self.domain.project_out(self._vectors, start)
        return start


@dataclass(frozen=True)
class Verdict:
    is_confirmed: bool
    missed: Block | None = None  # a direction that refutes the claim


def examine(
    C: Deflated,
    preconditioner: Operator | None,
    goes_on: Callable[[], bool],
    rng: np.random.Generator,
    fallback: Operator | None = None,
) -> Verdict:
    """Test whether C is positive definite. `fallback` replaces a preconditioner that is not."""
    cg = ConjugateGradients(C, C.start(rng), preconditioner)
    weight = 0.0
    while goes_on():
        try:
            cg.step()
        except Breakdown as breakdown:
            if breakdown.culprit != "A" and preconditioner is not fallback:
                return examine(C, fallback, goes_on, rng)
            return Verdict(False, breakdown.direction)
        # Plain CG's residuals are orthogonal, so the best mixture of them is smaller than the last.
        square = float(cg.squares[0])
        weight = (weight if preconditioner is None else 0) + (1 / square if square else math.inf)
        if weight * _FAILURE_PROBABILITY**2 >= 1:
            return Verdict(True)
    return Verdict(False)
