"""Where to ask what a Lanczos run may have missed: where f stands out, and A may have spectrum."""

import math

import numpy as np

from mfree.estimators.definiteness import Bounds
from mfree.estimators.functions import Function, snapped
from mfree.estimators.remainder import Remainder, Ritz, eigenpairs
from mfree.krylov.tridiagonal import Tridiagonal
from mfree.operators.base import Operator

_CELLS = 24
# Values of f on a grid: at least, at most, and where it is the same at all the nodes.
_COARSEST, _FINEST, _FOR_FLAT = 2**10, 2**14, 2**20
_LADDER = np.append(np.geomspace(1e-6, 1e2, 32), np.geomspace(1e3, 1e15, 5))


def _beyond(nodes: np.ndarray) -> np.ndarray:
    distances = (nodes[-1] - nodes[0] or abs(nodes[0])) * _LADDER
    return np.concatenate([nodes[0] - distances, nodes[-1] + distances])


def _peaks(sizes: np.ndarray) -> np.ndarray:
    """The row where each cell has its largest size, and each function its own."""
    sizes = np.fmax(sizes, 0)
    largest = sizes.max(axis=0)
    shared = (sizes / np.where((largest > 0) & (largest < np.inf), largest, 1)).max(axis=1)
    in_cells = shared.reshape(_CELLS, -1).argmax(axis=1)
    return np.append(in_cells + np.arange(0, len(sizes), len(sizes) // _CELLS), sizes.argmax(0))


def _outstanding(values: np.ndarray) -> np.ndarray:
    """The rows that are farthest from their cells' chords, and those about the sharpest bends."""
    cells = values.reshape(_CELLS, -1, values.shape[1])
    along = np.arange(cells.shape[1])[:, None] / (cells.shape[1] - 1)
    offsets = cells - cells[:, :1] - along * (cells[:, -1:] - cells[:, :1])
    bends = np.zeros(values.shape)
    bends[1:-1] = np.abs(values[:-2] + values[2:] - 2 * values[1:-1])
    sharpest = _peaks(bends)
    broad = _peaks(np.abs(offsets).reshape(values.shape))
    return np.concatenate([broad, sharpest - 1, sharpest, sharpest + 1]) % len(values)


def _has_jumps(values: np.ndarray) -> bool:
    steps = np.abs(np.diff(values, axis=0))
    usual = 100 * (steps[:-6] + steps[6:]) + 1e-6 * np.abs(values[3:-4])
    return bool(((steps[3:-3] > usual) & (steps[3:-3] < np.inf)).any())


class Survey:
    """Of f on fine grids, within `bounds` on the spectrum. Infinities and NaN are expected."""

    def __init__(self, f: Function, bounds: Bounds, size: int) -> None:
        self._f, self._bounds, self._size = f, (bounds.low, bounds.high), size
        self._covered, self._count = (math.inf, -math.inf), 0
        self._landmarks, self._even_values = np.empty(0), np.empty((0, 1))

    @property
    def has_jumps(self) -> bool:
        with np.errstate(all="ignore"):
            return _has_jumps(self._even_values)

    def _search(self, nodes: np.ndarray, count: int, noise: float) -> None:
        (least, greatest), scale = self._bounds, max(-nodes[0], nodes[-1]) or 1.0
        margin = (nodes[-1] - nodes[0] or scale) / 4
        low, high = max(nodes[0] - margin, least), min(nodes[-1] + margin, greatest)
        # Binary fractions hold the integers, at which graphs have eigenvalues for f to pick out.
        step = math.ldexp(1, math.frexp((high - low) / (count - 2))[1])
        even = np.clip(step * (np.floor(low / step) + np.arange(count)), low, high)
        # A second grid is even in the logarithm, for graded spectra and for outliers.
        ends = np.log([max(noise, 1e-17 * scale), 1e4 * scale])
        sizes = np.exp(ends[0] + (ends[1] - ends[0]) / (count // 4) * np.arange(count // 4))
        graded = np.clip(np.concatenate([-sizes[::-1], sizes]), least, greatest)
        grid = np.concatenate([even, graded])
        values = self._f.where_defined(grid)
        always = [-noise, 0, noise, *filter(math.isfinite, self._bounds)]
        self._landmarks = np.unique(np.append(grid[_outstanding(values)], always))
        self._even_values = values[:count]
        self._covered, self._count = (nodes[0] - margin, nodes[-1] + margin), count

    def points(
        self, nodes: np.ndarray, at_nodes: np.ndarray, noise: float, further: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Its landmarks, points beyond the nodes, and `further` ones; and f there."""
        is_flat = np.abs(at_nodes - at_nodes[0]).max(axis=0) <= 1e-12 * np.abs(at_nodes[0])
        wanted = _FOR_FLAT if is_flat.any() else min(4 * self._size, _FINEST)
        count = max(1 << (wanted // at_nodes.shape[1]).bit_length() >> 1, _COARSEST)
        if count > self._count or nodes[0] < self._covered[0] or nodes[-1] > self._covered[1]:
            self._search(nodes, count, noise)
        points = np.sort(np.concatenate([self._landmarks, _beyond(nodes), further]))
        is_apart = np.searchsorted(nodes, points - noise) == np.searchsorted(
            nodes, points + noise, "right"
        )
        points = points[is_apart & (points >= self._bounds[0]) & (points <= self._bounds[1])]
        values = self._f.where_defined(points)
        # The points beside zero speak for a pole there.
        is_void = np.isnan(values) | (np.isinf(values) & (points == 0)[:, None])
        is_kept = ~is_void.any(axis=1)
        return points[is_kept], values[is_kept]


class Scout:
    """A run from a random start, which has some weight on every eigenvector, as b need not."""

    def __init__(self, A: Operator, f: Function, dtype: np.dtype) -> None:
        self._A, self._f, self._dtype = A, f, dtype
        self._negligible = 1e-6 / A.shape[0]  # a Gaussian has less once in a thousand times
        self._lanczos: Tridiagonal | None = None
        self._ritz: Ritz | None = None
        self.eigenvalues = np.empty(0)  # the nodes that have converged
        self._null_radius = 0.0
        self.depth, self.points = 0, np.empty(0)

    def deepen(self, depth: int, noise: float) -> None:
        if self._lanczos is None:
            start = self._A.domain.random(1, self._dtype, np.random.default_rng(1))
            self._lanczos = Tridiagonal(self._A, start)
        for _ in range(depth - self.depth):
            self._lanczos.step()
        alphas, betas = np.ravel(self._lanczos.alphas), np.ravel(self._lanczos.betas)
        if not np.isfinite(alphas + betas).all():
            raise ValueError(f"products with A overflow {self._dtype}; scale A down")
        nodes, vectors = eigenpairs(alphas, betas[:-1])
        self.depth, self._ritz = depth, Ritz(nodes, vectors[0], betas[-1] * vectors[-1], betas)
        found = nodes[vectors[0] ** 2 >= self._negligible]
        self._found, self.points = found, np.append(found, _beyond(found))
        self.eigenvalues = nodes[np.abs(self._ritz.residuals) <= 100 * noise]
        # Where f has a pole at an eigenvalue 0, b is taken to lie in the range of A.
        is_null = snapped(found, noise, self._A.shape[0], self._dtype) == 0
        if is_null.any() and not np.isfinite(self._f.where_defined(np.zeros(1))).all():
            self._null_radius = np.abs(found[~is_null]).min(initial=np.inf) / 2

    def allows(self, points: np.ndarray) -> np.ndarray:
        """Whether each may be an eigenvalue."""
        if self._ritz is None:
            return np.ones(len(points), bool)
        is_empty = Remainder(self._ritz, points).weights < self._negligible
        return (~is_empty | np.isin(points, self._found)) & (np.abs(points) >= self._null_radius)
