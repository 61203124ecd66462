"""The four ways to choose the directions of a Nyström sketch."""

import math
from copy import deepcopy

import numpy as np
import scipy.linalg

from mfree.backends.space import Block
from mfree.core.monitor import Monitor
from mfree.krylov.basis import Basis
from mfree.krylov.orthogonal import orthonormalize
from mfree.lowrank.factor import Factor, not_semidefinite
from mfree.operators.base import Operator

_NORM_PROBES = 16
_FLOAT64 = np.dtype(np.float64)


class Sketch:
    """Grows a factor. `is_complete` says that A has nothing more to give above rounding level."""

    name = ""
    _BLOCK = 256
    # The width of each Gaussian block so far, and the generator as it stood before that.
    draws: tuple[tuple[int, np.random.Generator], ...] = ()

    def __init__(self, factor: Factor, rng: np.random.Generator) -> None:
        self.factor, self.A, self.space, self.rng = factor, factor.A, factor.space, rng
        self.size = factor.rank  # directions drawn so far, of which the factor may have kept fewer
        self.is_complete = False

    def grow_to(self, size: int, monitor: Monitor | None = None) -> None:
        """Draw up to that size. A monitor hears of each block, and how much it added."""
        factor, size = self.factor, min(size, self.factor.capacity)
        while self.size < size and not self.is_complete and not (monitor and monitor.stopped):
            self.size += self._draw(min(size - self.size, self._block()))
            self.is_complete |= self.size >= self.space.size
            if monitor is not None:
                monitor.record(factor.level() / factor.squares.max() if factor.rank else 0.0)

    def _block(self) -> int:
        return self._BLOCK

    def _draw(self, count: int) -> int:
        """Absorb up to `count` more directions, and return how many."""
        raise TypeError(f"{type(self).__name__} draws nothing")

    def _read(self, indices: np.ndarray) -> Block:
        columns = self.space.basis(len(indices), self.factor.dtype)
        self.A.read_columns(indices, columns)
        return columns


class GaussianSketch(Sketch):
    name = "gaussian"

    def _block(self) -> int:
        # A sketch of much of the space is orthonormalised, which is cheapest in one piece.
        return self.space.size if 4 * self.factor.capacity > self.space.size else self._BLOCK

    def _earlier_directions(self) -> Block | None:
        """An orthonormal basis of them, drawn again since it is seldom needed."""
        space, dtype = self.space, self.factor.dtype
        basis = Basis(space, self.size, dtype, self.rng)
        for count, rng in self.draws:
            basis.extend(space.random(count, dtype, deepcopy(rng)))
        return basis[:] if basis.count else None

    def _draw(self, count: int) -> int:
        space, factor, state = self.space, self.factor, deepcopy(self.rng)
        sketch = space.random(count, factor.dtype, self.rng)
        # Gaussian vectors are nearly orthonormal as they are, until they fill much of the space.
        if 2 * (self.size + count) > space.size:
            sketch = orthonormalize(space, sketch, self.rng, self._earlier_directions())[0]
        elif 4 * count > space.size:
            sketch = orthonormalize(space, sketch, self.rng)[0]
        else:
            space.scale(sketch, space.size**-0.5)
        self.draws = (*self.draws, (count, state))
        self.is_complete = factor.absorb_products(sketch).shape[1] < max(count - 2, 1)
        return count


class UniformSketch(Sketch):
    name = "uniform"

    def __init__(self, factor: Factor, rng: np.random.Generator) -> None:
        super().__init__(factor, rng)
        self._weights = self._initial_weights()

    def _initial_weights(self) -> Block:
        return self.space.constant(1, _FLOAT64)

    def _draw(self, count: int) -> int:
        indices = self.space.sample_rows(self._weights, count, self.rng)
        self.is_complete = len(indices) < count
        if len(indices):
            self.space.put_rows(self._weights, indices, np.zeros((len(indices), 1)))
            self.factor.absorb_columns(indices, self._read(indices))
        return len(indices)


class ImportanceSketch(UniformSketch):
    """Columns in proportion to their squared norms: exact, or else the row norms of a sketch."""

    name = "importance"

    def _initial_weights(self) -> Block:
        squares = self.A.known_column_squares()
        if squares is not None:
            return squares
        probes = self.space.random(_NORM_PROBES, self.factor.dtype, self.rng)
        return self.space.row_squares(self.A.times(probes))


class PivotedSketch(Sketch):
    """Blocked, randomly pivoted Cholesky: columns in proportion to the remainder's diagonal.

    Where the diagonal is unknown, the remainder's row norms on a few probes stand in for it.
    """

    name = "pivoted"
    # A proposed pivot is passed over if its fellows explain all but this share of it.
    _NOVELTY = 0.1

    def __init__(self, factor: Factor, rng: np.random.Generator) -> None:
        super().__init__(factor, rng)
        diagonal, space = self.A.known_diagonal(), self.space
        self._probes, self.pivots = None, np.zeros(0, int)
        if diagonal is None:
            self._probes = space.random(_NORM_PROBES, factor.dtype, rng)
            self._images = self.A.times(self._probes)
        else:
            self._weights = space.copy(space.map("real", diagonal), _FLOAT64)
            self._largest = space.extremes(self._weights)[1]
        self._subtract(factor.columns)

    def _block(self) -> int:
        # Early pivots change the remainder most, so blocks start small.
        return min(self._BLOCK, 16 + self.size // 2)

    def _subtract(self, new: Block) -> None:
        space = self.space
        if self._probes is not None:
            space.combine(new, space.inner(new, self._probes), self._images, -1, 1)
            self._weights = space.map("sqrt", space.row_squares(self._images))
            return
        space.update(self._weights, 1, space.row_squares(new), -1)
        lowest, eps = space.extremes(self._weights)[0], float(np.finfo(new.dtype).eps)
        if lowest < -max(math.sqrt(eps) * self._largest, self.factor.nu * eps**-0.25):
            raise not_semidefinite(lowest)

    def _draw(self, count: int) -> int:
        space, factor = self.space, self.factor
        is_cheap = self.A.column_cost() < math.inf
        indices = space.sample_rows(self._weights, count + is_cheap * (count // 4), self.rng)
        if not len(indices):
            self.is_complete = True
            return 0
        columns = self._read(indices)
        if is_cheap:
            chosen = self._novel(indices, columns)[:count]
            indices, columns = indices[chosen], space.take_columns(columns, chosen)
        self.pivots = np.append(self.pivots, indices)
        new = factor.absorb_columns(indices, columns)
        self._subtract(new)
        self.is_complete = not new.shape[1] or space.extremes(self._weights)[1] <= 2 * factor.nu
        return new.shape[1]

    def _novel(self, indices: np.ndarray, columns: Block) -> np.ndarray:
        """Which proposals are worth their place in the factor, the most novel first."""
        rows = self.space.rows(self.factor.columns, indices)
        core = self.space.rows(columns, indices) - rows @ rows.conj().T
        diagonal = core.diagonal().real
        scales = 1 / np.sqrt(np.where(diagonal > 0, diagonal, np.inf))
        core = core * scales * scales[:, None]
        np.fill_diagonal(core, diagonal > 0)  # exactly, or rounding would pick the first pivot
        pstrf = scipy.linalg.get_lapack_funcs("pstrf", [core])
        _, order, rank, _ = pstrf(core, tol=self._NOVELTY)
        return order[: max(rank, 1)] - 1


SKETCHES = {s.name: s for s in (GaussianSketch, UniformSketch, ImportanceSketch, PivotedSketch)}


def cheapest_sketch(A: Operator, size: int) -> type[Sketch]:
    """Pivoting, where products would cost more than reading columns and factorising them."""
    is_readable = A.cost(size) / size > A.column_cost() + 2 * A.shape[0] * size
    return PivotedSketch if is_readable and A.known_diagonal() is not None else GaussianSketch
