"""A symmetric kernel's derivatives in the logarithms of its lengthscales, a strip at a time.

With s the squared distance and sₚ coordinate p's part of it, ∂f/∂log ℓₚ = −2 f′(s) · sₚ. The slope
−2 f′(s) is formed once for a strip, and serves every coordinate. All of it is in float64.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from mfree.backends.cpu import jit, tiles
from mfree.backends.cpu.kernel import COST_PER_JOB, Region, TiledKernel, entry_cost, schedule
from mfree.backends.cpu.pointers import at
from mfree.backends.cpu.profiles import apply_profile
from mfree.backends.cpu.simd import load, store, width, zero_registers
from mfree.backends.cpu.threads import workers_for
from mfree.backends.cpu.tiles import (
    TALL_STRIP,
    TILE,
    add_mirrored,
    add_product,
    differences,
    panel_of,
)

_ENTRIES = TALL_STRIP * TILE
_NUDGE = 6e-6  # the cube root of eps, for a central difference
_SHARED = -1  # in place of a coordinate: the one lengthscale of them all
_PER_PASS = 32  # coordinates, which bounds the memory


@jit.helper
def _profile_at(squares: Any, stretch: float, profile: int, out: Any) -> None:
    for k in range(_ENTRIES):
        out[k] = stretch * squares[k]
    apply_profile(profile, out, np.intp(_ENTRIES))


@jit.helper
def _fill_slopes(x: Any, y: Any, weights: Any, profile: int, strips: Any) -> None:
    """Squared distances in the first strip, and slopes in the second. The third is spare."""
    squares, slopes, spare = at(strips, 0), at(strips, _ENTRIES), at(strips, 2 * _ENTRIES)
    for i in range(TALL_STRIP):
        for j in range(0, TILE, width(zero_registers(y, 3))):
            distances = differences(at(x, i), at(y, j), at(weights, 0), weights.size)
            store(distances, at(squares, i * TILE + j))
    if profile == 0:
        _profile_at(squares, 1.0, profile, slopes)
    elif profile == 1:
        _profile_at(squares, 1.0, profile, slopes)
        for k in range(_ENTRIES):
            slopes[k] /= np.sqrt(squares[k] + 1e-300)
    elif profile <= 3:  # a Matérn kernel's slope is the next rougher one, stretched
        stretch = 3.0 if profile == 2 else 5.0 / 3.0
        _profile_at(squares, stretch, profile - 1, slopes)
        for k in range(_ENTRIES):
            slopes[k] *= stretch
    else:
        _profile_at(squares, 1 - _NUDGE, profile, slopes)
        _profile_at(squares, 1 + _NUDGE, profile, spare)
        for k in range(_ENTRIES):
            slopes[k] = (slopes[k] - spare[k]) / (_NUDGE * squares[k] + 1e-300)


@jit.helper
def _fill_derivative(x: Any, y: Any, weights: Any, p: int, strips: Any) -> Any:
    """The derivative for coordinate p, in the spare strip."""
    like, out = zero_registers(y, 3), at(strips, 2 * _ENTRIES)
    for i in range(TALL_STRIP):
        for j in range(0, TILE, width(like)):
            place = i * TILE + j
            if p == _SHARED:
                part = load(like, at(strips, place))
            else:
                part = differences(at(x, p * TILE + i), at(y, p * TILE + j), at(weights, p), 1)
            store(part * load(like, at(strips, _ENTRIES + place)), at(out, place))
    return out


@jit.helper
def _multiply_range(
    job: Any, points: Any, weights: Any, coordinates: Any, vectors: Any, sums: Any, profile: int
) -> None:
    count, strips = vectors.shape[1], np.empty(3 * _ENTRIES)
    rows, columns = np.intp(TALL_STRIP), np.intp(TILE)
    for across in range(job[2], job[3]):
        for down in range(job[0], min(job[1], across + 1)):
            for top in range(0, TILE, TALL_STRIP):
                x, y = at(panel_of(points, down), top), panel_of(points, across)
                _fill_slopes(x, y, weights, profile, strips)
                for k in range(coordinates.size):
                    strip, own = _fill_derivative(x, y, weights, coordinates[k], strips), sums[k]
                    out = at(panel_of(own, down), top)
                    add_product(strip, rows, columns, panel_of(vectors, across), count, out)
                    if down != across:
                        left = at(panel_of(vectors, down), top)
                        add_mirrored(strip, rows, columns, left, count, panel_of(own, across))


@jit.parallel
def _multiply_tiles(
    worker: int,
    workers: int,
    jobs: Any,
    points: Any,
    weights: Any,
    coordinates: Any,
    vectors: Any,
    sums: Any,
    profile: int,
) -> None:
    first, last = jit.share(len(jobs), worker, workers)
    for job in range(first, last):
        _multiply_range(jobs[job], points, weights, coordinates, vectors, sums, profile)


@jit.serial
def _contract_tiles(
    down: int, points: Any, weights: Any, coordinates: Any, matrix: Any, totals: Any, profile: int
) -> None:
    """Add Σ matrix[i, j] · derivative[i, j] over j < i, for the rows of one panel."""
    strips = np.empty(3 * _ENTRIES)
    for across in range(down + 1):
        for top in range(0, min(TILE, len(matrix) - down * TILE), TALL_STRIP):
            x, y = at(panel_of(points, down), top), panel_of(points, across)
            _fill_slopes(x, y, weights, profile, strips)
            for k in range(coordinates.size):
                strip, total = _fill_derivative(x, y, weights, coordinates[k], strips), 0.0
                first = down * TILE + top
                for row in range(first, min(first + TALL_STRIP, len(matrix))):
                    given = at(matrix, row * len(matrix) + across * TILE)
                    own = at(strip, (row - first) * TILE)
                    for j in range(min(TILE, row - across * TILE)):
                        total += given[j] * own[j]
                totals[k] += total


class LengthscaleDerivatives:
    """The matrices ∂K/∂ℓ for lengthscales of that shape: one for all coordinates, or one each."""

    def __init__(self, kernel: TiledKernel, shape: tuple[int, ...]) -> None:
        self._kernel, self.shape = kernel, shape
        is_shared = shape in ((), (1,))
        self._coordinates = np.array([_SHARED]) if is_shared else np.arange(shape[0])
        self._scales = kernel.variance * kernel.weights[self._coordinates]

    def times(self, block: np.ndarray, region: Region | None = None) -> Iterator[np.ndarray]:
        """Each derivative's product with a real block, or that of its tiles in a region."""
        kernel, points = self._kernel, self._kernel.rows.panels
        vectors = tiles.to_panels(np.require(block, np.float64, "C"))
        for first in range(0, len(self._coordinates), _PER_PASS):
            coordinates = self._coordinates[first : first + _PER_PASS]
            cost = entry_cost(kernel.weights.size, 2 * block.shape[1] * len(coordinates), 8)
            workers = max(1, min(workers_for(cost * len(block) ** 2 / 4), len(points) // 2))
            most = max(1, int(COST_PER_JOB / (cost * TILE**2)))
            sums = np.zeros((len(coordinates), *vectors.shape))
            for jobs in schedule(len(points), len(points), True, workers, most, region):
                arguments = jobs, points, kernel.weights, coordinates, vectors, sums
                kernel.profile.run(_multiply_tiles, workers, *arguments)
            for panels, scale in zip(sums, self._scales[first:], strict=False):
                out = np.empty(block.shape)
                tiles.from_panels(panels, scale, out)
                yield out

    def traces(self, lower: np.ndarray) -> np.ndarray:
        """tr(S ∂K/∂ℓ) for each lengthscale, from the lower triangle of a symmetric S."""
        kernel, totals = self._kernel, np.zeros(len(self._coordinates))
        matrix = np.require(lower, np.float64, "C")
        for down in range(len(kernel.rows.panels)):
            arguments = kernel.rows.panels, kernel.weights, self._coordinates, matrix, totals
            kernel.profile.run(_contract_tiles, down, *arguments)
        return 2 * self._scales * totals
