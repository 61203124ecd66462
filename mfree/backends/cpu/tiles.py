"""The compiled loops of a kernel matrix, which form it a strip at a time and never store it.

Points and vectors are laid out in panels, `(tiles, depth, TILE)`: `TILE` points side by side, one
coordinate or column after another. A strip is a few rows of one `TILE × TILE` tile, small enough to
stay in cache from its distances to its products.
"""

from typing import Any

import numpy as np

from mfree.backends.cpu import jit
from mfree.backends.cpu.pointers import at
from mfree.backends.cpu.profiles import apply_profile
from mfree.backends.cpu.simd import (
    add_row_sums,
    any_below,
    load,
    load_rows,
    store,
    width,
    zero_registers,
)

TILE = 240  # a multiple of three registers of any size, and no power of two, which would alias
STEP = 12  # the loops take three, four or six rows at a time
TALL_STRIP = 48
# From this dimension on, ‖x‖² + ‖y‖² − 2x·y is faster than taking differences.
EXPAND_FROM = 4


@jit.inline
def outer_products(left: Any, row: int, step: int, right: Any, depth: int) -> tuple[Any, ...]:
    """Σₚ left[r·row + p·step] · right[p, :] for r = 0 … 3, three registers wide."""
    s0 = s1 = s2 = s3 = zero_registers(right, 3)
    for p in range(depth):
        values = load(s0, at(right, p * TILE))
        s0 += left[p * step] * values
        s1 += left[p * step + row] * values
        s2 += left[p * step + 2 * row] * values
        s3 += left[p * step + 3 * row] * values
    return s0, s1, s2, s3


@jit.inline
def differences(x: Any, y: Any, weights: Any, dimension: int) -> Any:
    """Squared distances from one point to three registers of points, with no cancellation."""
    total = zero_registers(y, 3)
    for p in range(dimension):
        difference = (load(total, at(y, p * TILE)) - x[p * TILE]) * weights[p]
        total += difference * difference
    return total


@jit.inline
def _store_expanded(dots: Any, x: Any, y: Any, weights: Any, dimension: int, out: Any) -> None:
    """Store ‖x‖² + ‖y‖² − 2x·y, or the differences where a pair is too near for that."""
    norm, near = 2 * dimension * TILE, (2 * dimension + 1) * TILE
    squared = (load(dots, at(y, norm)) + x[norm]) - 2.0 * dots
    if any_below(squared, x[near]):
        squared = differences(x, y, weights, dimension)
    store(squared, out)


@jit.helper
def _fill_strip(
    x: Any, rows: int, y: Any, columns: int, weights: Any, dimension: int, profile: int, strip: Any
) -> None:
    """Kernel entries between points of two panels, in a strip of `rows` by `columns`."""
    span = width(zero_registers(y, 3))
    if dimension < EXPAND_FROM:
        for i in range(rows):
            for j in range(0, columns, span):
                store(differences(at(x, i), at(y, j), weights, dimension), at(strip, i * TILE + j))
    else:
        centred = dimension * TILE
        for j in range(0, columns, span):
            y_j = at(y, j)
            for i in range(0, rows, 4):
                s0, s1, s2, s3 = outer_products(
                    at(x, centred + i), 1, TILE, at(y_j, centred), dimension
                )
                out = at(strip, i * TILE + j)
                _store_expanded(s0, at(x, i), y_j, weights, dimension, out)
                _store_expanded(s1, at(x, i + 1), y_j, weights, dimension, at(out, TILE))
                _store_expanded(s2, at(x, i + 2), y_j, weights, dimension, at(out, 2 * TILE))
                _store_expanded(s3, at(x, i + 3), y_j, weights, dimension, at(out, 3 * TILE))
    if columns == TILE:
        apply_profile(profile, strip, rows * TILE)
    else:
        for i in range(rows):
            apply_profile(profile, at(strip, i * TILE), columns)


@jit.inline
def _add_to(total: Any, out: Any) -> None:
    store(load(total, out) + total, out)


@jit.helper
def add_product(strip: Any, rows: int, columns: int, vectors: Any, count: int, out: Any) -> None:
    """out[c, i] += Σⱼ strip[i, j] · vectors[c, j]."""
    lanes = width(zero_registers(strip, 1))
    grouped = count - count % 4
    for c in range(0, grouped, 4):
        v = at(vectors, c * TILE)
        for i in range(0, rows, 3):
            s0 = s1 = s2 = s3 = zero_registers(strip, 3)
            for j in range(0, columns, lanes):
                entries = load_rows(s0, at(strip, i * TILE + j), TILE)
                s0 += entries * load_rows(s0, at(v, j), 0)
                s1 += entries * load_rows(s0, at(v, j + TILE), 0)
                s2 += entries * load_rows(s0, at(v, j + 2 * TILE), 0)
                s3 += entries * load_rows(s0, at(v, j + 3 * TILE), 0)
            add_row_sums(s0, at(out, c * TILE + i))
            add_row_sums(s1, at(out, (c + 1) * TILE + i))
            add_row_sums(s2, at(out, (c + 2) * TILE + i))
            add_row_sums(s3, at(out, (c + 3) * TILE + i))
    for c in range(grouped, count):
        for i in range(0, rows, STEP):
            total = zero_registers(strip, STEP)
            for j in range(0, columns, lanes):
                entries = load_rows(total, at(strip, i * TILE + j), TILE)
                total += entries * load_rows(total, at(vectors, c * TILE + j), 0)
            add_row_sums(total, at(out, c * TILE + i))


@jit.helper
def add_mirrored(strip: Any, rows: int, columns: int, vectors: Any, count: int, out: Any) -> None:
    """out[c, j] += Σᵢ vectors[c, i] · strip[i, j]."""
    grouped = count - count % 4
    for j in range(0, columns, width(zero_registers(strip, 3))):
        for c in range(0, grouped, 4):
            s0, s1, s2, s3 = outer_products(at(vectors, c * TILE), TILE, 1, at(strip, j), rows)
            _add_to(s0, at(out, c * TILE + j))
            _add_to(s1, at(out, (c + 1) * TILE + j))
            _add_to(s2, at(out, (c + 2) * TILE + j))
            _add_to(s3, at(out, (c + 3) * TILE + j))
        for c in range(grouped, count):
            total = zero_registers(strip, 3)
            for i in range(rows):
                total += vectors[c * TILE + i] * load(total, at(strip, i * TILE + j))
            _add_to(total, at(out, c * TILE + j))


@jit.inline
def _extent(points: int, tile: int, multiple: int) -> int:
    """How much of a tile to compute: its points, rounded up into the padding."""
    return (min(TILE, points - tile * TILE) + multiple - 1) // multiple * multiple


@jit.inline
def _new_strip(like: Any) -> Any:
    return np.zeros((TALL_STRIP + 1) * TILE, like.dtype)  # a spare row for the last pack's overhang


@jit.inline
def panel_of(panels: Any, tile: int) -> Any:
    return at(panels, tile * panels.shape[1] * TILE)


@jit.helper
def _multiply_range(
    job: Any, kernel: Any, vectors: Any, sums: Any, mirror: bool, profile: int, buffer: Any
) -> None:
    x, m, y, n, weights = kernel
    count = vectors.shape[1]
    strip = at(buffer, 0)
    height = STEP if count < 4 and weights.size < 16 else TALL_STRIP
    for across in range(job[2], job[3]):
        columns = _extent(n, across, width(zero_registers(x, 3)))
        for down in range(job[0], min(job[1], across + 1) if mirror else job[1]):
            extent = _extent(m, down, STEP)
            for top in range(0, extent, height):
                rows = min(height, extent - top)
                x_top, y_all = at(panel_of(x, down), top), panel_of(y, across)
                _fill_strip(
                    x_top, rows, y_all, columns, at(weights, 0), weights.size, profile, strip
                )
                out = at(panel_of(sums, down), top)
                add_product(strip, rows, columns, panel_of(vectors, across), count, out)
                if mirror and down != across:
                    left = at(panel_of(vectors, down), top)
                    add_mirrored(strip, rows, columns, left, count, panel_of(sums, across))


@jit.parallel
def multiply_tiles(
    worker: int,
    workers: int,
    jobs: Any,
    kernel: Any,
    vectors: Any,
    sums: Any,
    mirror: bool,
    profile: int,
) -> None:
    """Add the products of ranges of tiles to `sums`; no two jobs may write to the same panel.

    A job is (first row, end row, first column, end column). With `mirror`, only tiles on and above
    the diagonal are formed, and each stands for its transpose too.
    """
    first, last = jit.share(len(jobs), worker, workers)
    for job in range(first, last):
        _multiply_range(jobs[job], kernel, vectors, sums, mirror, profile, _new_strip(sums))


@jit.parallel
def copy_entries(
    worker: int, workers: int, kernel: Any, scale: Any, out: Any, profile: int
) -> None:
    """Write `scale` times the whole kernel matrix to a row-major array."""
    x, m, y, n, weights = kernel
    (first, last), buffer = jit.share(len(y), worker, workers), _new_strip(out)
    strip, rows = at(buffer, 0), np.intp(STEP)  # a literal would compile the helpers anew
    for across in range(first, last):
        columns = _extent(n, across, width(zero_registers(x, 3)))
        for top in range(0, m, STEP):
            x_top, y_all = at(panel_of(x, top // TILE), top % TILE), panel_of(y, across)
            _fill_strip(x_top, rows, y_all, columns, at(weights, 0), weights.size, profile, strip)
            for i in range(min(STEP, m - top)):
                target = at(out, (top + i) * n + across * TILE)
                for j in range(min(TILE, n - across * TILE)):
                    target[j] = scale * buffer[i * TILE + j]


@jit.serial
def to_panels(block: Any) -> Any:
    """The rows of a block as panels, padded with zeros."""
    panels = np.zeros(((len(block) + TILE - 1) // TILE, block.shape[1], TILE), block.dtype)
    for i in range(len(block)):
        for c in range(block.shape[1]):
            panels[i // TILE, c, i % TILE] = block[i, c]
    return panels


@jit.serial
def from_panels(panels: Any, scale: Any, out: Any) -> None:
    """Undo `to_panels`, scaling on the way."""
    for i in range(len(out)):
        for c in range(out.shape[1]):
            out[i, c] = scale * panels[i // TILE, c, i % TILE]
