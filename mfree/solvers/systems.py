"""Problems that a recurrence can correct: their iterate, their true residuals, and their goals.

Right-hand sides are scaled by powers of two to about unit norm, so that nothing overflows. With a
sequence of shifts, each shift has a copy of every right-hand side as columns of its own.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mfree.backends.space import Block, Space
from mfree.krylov.cg import LeastSquaresGradients
from mfree.operators.base import Operator
from mfree.operators.derived import Gram

_WILD = 1e4
# Gives the goals for the norms of a recurrence's residuals, as they stand after a step.
Goals = Callable[[Any], list[float]]


def unit_scales(norms: np.ndarray) -> np.ndarray:
    """Powers of two near the norms, and 1 for a zero."""
    return np.ldexp(1.0, np.clip(np.frexp(norms)[1], -1020, 1020))


class System:
    """`(A + shifts[j]) x = b` for each column j. `norms` are those of the true residuals `r`."""

    def __init__(
        self, A: Operator, b: Block, shifts: np.ndarray | None, rtol: float, atol: float
    ) -> None:
        """It takes over the block `b`."""
        self.A, self.space, self.shifts = A, A.domain, shifts
        sizes = A.codomain.norms(b)
        self.scales = unit_scales(sizes)
        A.codomain.scale(b, 1 / self.scales)
        self.b, self.sizes = b, sizes / self.scales
        self.targets = np.maximum(rtol * self.sizes, atol / self.scales)
        self.x = self.space.zeros(b.shape[1], b.dtype)
        self._start()
        self.first_norms = np.where(self.norms > 0, self.norms, 1)

    def _start(self) -> None:
        self.r, self.norms = self.space.copy(self.b), self.sizes.copy()
        self.square = self.A  # the operator of which `r` is the residual

    def shifts_of(self, columns: np.ndarray) -> np.ndarray | None:
        return None if self.shifts is None else self.shifts[columns]

    def is_met(self) -> np.ndarray:
        return self.norms <= self.targets

    def relative_residuals(self) -> np.ndarray:
        return self.norms / np.where(self.sizes > 0, self.sizes, 1)

    def misfit(self, columns: np.ndarray, x: Block) -> Block:
        """b − Ax."""
        image = self.A.times(x)
        self.A.codomain.update(image, -1, self.A.codomain.take_columns(self.b, columns), 1)
        return image

    def move(self, columns: np.ndarray, x: Block, only_if_better: np.ndarray) -> None:
        """Make `x` the iterate of those columns."""
        r = self.misfit(columns, x)
        if self.shifts is not None:
            self.space.update(r, 1, x, -self.shifts[columns])
        self._accept(columns, only_if_better, self.space.norms(r), x, r)

    def _accept(
        self, columns: np.ndarray, only_if_better: np.ndarray, norms: np.ndarray, x: Block, r: Block
    ) -> np.ndarray:
        # CG's residual may rise on its way, but one that has run wild is no place to go on from.
        taken = np.flatnonzero(norms < self.norms[columns] * np.where(only_if_better, 1, _WILD))
        self.norms[columns[taken]] = norms[taken]
        self.x = _replace(self.space, self.x, columns, x, taken)
        self.r = _replace(self.space, self.r, columns, r, taken)
        return taken

    def recurrence(
        self, kind: Any, columns: np.ndarray, units: np.ndarray, preconditioner: Any
    ) -> Any:
        """One that corrects those columns, in those units."""
        r = _in_units(self.space, self.r, columns, units)
        return kind(self.A, r, preconditioner, self.shifts_of(columns))

    def goals(self, columns: np.ndarray, units: np.ndarray) -> Goals:
        fixed = (self.targets[columns] / units).tolist()
        return lambda recurrence: fixed

    def shared_goal(self) -> float:
        """For the one residual that all shifts of one right-hand side start from."""
        return 0.9 * float(self.targets[0])


class LeastSquares(System):
    """Minimises `‖Ax − b‖² + shifts[j] ‖x‖²`. Here `r` is the residual of the normal equations.

    As in LSQR, a column is done when its misfit is small, or ‖r‖ is small beside ‖A‖ ‖misfit‖.
    """

    def __init__(self, norm: float, normal_rtol: float, *arguments: Any) -> None:
        self.norm, self._normal_rtol = norm, normal_rtol
        super().__init__(*arguments)
        # The misfits that end a column. A penalty makes a small one no sign of the minimiser.
        self._enough = np.where(0 if self.shifts is None else self.shifts, -1, self.targets)

    def _start(self) -> None:
        self.misfits, self.misfit_norms = self.A.codomain.copy(self.b), self.sizes.copy()
        self.r = self.A.adjoint_times(self.b)
        self.norms, self.square = self.space.norms(self.r), Gram(self.A)

    def is_met(self) -> np.ndarray:
        is_stationary = self.norms <= self._normal_rtol * self.norm * self.misfit_norms
        return is_stationary | (self.misfit_norms <= self._enough)

    def relative_residuals(self) -> np.ndarray:
        return self.misfit_norms / np.where(self.sizes > 0, self.sizes, 1)

    def shared_goal(self) -> float:
        # The misfits are not known yet. One that ends smaller than this gets a round of its own.
        return self._normal_rtol * self.norm * float(self.sizes[0]) / 100

    def normal_residuals(self) -> np.ndarray:
        scale = self.norm * self.misfit_norms
        return self.norms / np.where(scale > 0, scale, 1)

    def move(self, columns: np.ndarray, x: Block, only_if_better: np.ndarray) -> None:
        misfits, images = self.misfit(columns, x), self.A.codomain
        r = self.A.adjoint_times(misfits)
        if self.shifts is not None:
            self.space.update(r, 1, x, -self.shifts[columns])
        misfit_norms = images.norms(misfits)
        only_if_better = only_if_better & (misfit_norms >= self.misfit_norms[columns])
        taken = self._accept(columns, only_if_better, self.space.norms(r), x, r)
        self.misfits = _replace(images, self.misfits, columns, misfits, taken)
        self.misfit_norms[columns[taken]] = misfit_norms[taken]

    def recurrence(
        self, kind: Any, columns: np.ndarray, units: np.ndarray, preconditioner: Any
    ) -> Any:
        shifts = self.shifts_of(columns)
        misfits = _in_units(self.A.codomain, self.misfits, columns, units)
        penalty = _in_units(self.space, self.x, columns, units)
        self.space.scale(penalty, 0.0 if shifts is None else shifts)
        r = _in_units(self.space, self.r, columns, units)
        return LeastSquaresGradients(misfits, penalty, self.A, r, preconditioner, shifts)

    def goals(self, columns: np.ndarray, units: np.ndarray) -> Goals:
        enough = (self._enough[columns] / (2 * units)).tolist()
        factor = self._normal_rtol * self.norm

        def goals(recurrence: Any) -> list[float]:
            misfits = zip(map(math.sqrt, recurrence.misfit_squares.tolist()), enough, strict=True)
            return [math.inf if misfit <= least else factor * misfit for misfit, least in misfits]

        return goals


def _in_units(space: Space, block: Block, columns: np.ndarray, units: np.ndarray) -> Block:
    part = space.take_columns(block, columns)
    space.scale(part, 1 / units)
    return part


def _replace(space: Space, old: Block, columns: np.ndarray, new: Block, taken: np.ndarray) -> Block:
    if len(taken) == old.shape[1]:
        return new
    space.put_columns(old, columns[taken], space.take_columns(new, taken))
    return old
