"""The compiled loops of a sparse inverse Cholesky factor G, with `G A Gᴴ ≈ I`.

Rows come in groups that share a *neighbourhood*: some rows of earlier groups, and then the group's
own. One Cholesky factorisation of that principal submatrix gives all of the group's rows of G, as
a dense panel. Submatrices are row-major in one flat array, and only their lower triangles count.
BLAS must be held to one thread around these loops.
"""

from typing import Any, NamedTuple

import numpy as np

from mfree.backends.cpu import jit
from mfree.backends.cpu.pointers import at, call

_UPPER, _LEFT, _PLAIN, _TRANSPOSED = map(ord, "ULNT")


class Groups(NamedTuple):
    """Group g has `members[starts[g]:starts[g + 1]]`, of which the last `owned[g]` are its own."""

    starts: np.ndarray
    members: np.ndarray
    owned: np.ndarray
    panels: np.ndarray  # where each group's rows of G begin


@jit.inline
def neighbourhood(groups: Groups, g: int) -> tuple[Any, int]:
    return at(groups.members, groups.starts[g]), groups.starts[g + 1] - groups.starts[g]


@jit.parallel
def add_sparse(
    worker: int, workers: int, groups: Groups, offsets: Any, matrix: Any, scale: float, blocks: Any
) -> None:
    """Add a CSR matrix's entries. Its rows need not be sorted or free of duplicates."""
    bounds, columns, values = matrix
    place = np.zeros(bounds.size, np.int32)  # one more than a row's place among the members
    first, last = jit.share(offsets.size - 1, worker, workers)
    for g in range(first, last):
        members, size = neighbourhood(groups, g)
        for a in range(size):
            place[members[a]] = a + 1
            line = at(blocks, offsets[g] + a * size - 1)
            for p in range(bounds[members[a]], bounds[members[a] + 1]):
                if place[columns[p]]:
                    line[place[columns[p]]] += scale * values[p]
        for a in range(size):
            place[members[a]] = 0


@jit.helper
def _gather(members: Any, size: int, source: Any) -> Any:
    rows = np.empty((size, source.shape[1]), source.dtype)
    for a in range(size):
        row, target = at(source, members[a] * source.shape[1]), at(rows, a * source.shape[1])
        for c in range(source.shape[1]):
            target[c] = row[c]
    return rows


@jit.helper
def _factor_group(
    routines: Any, block: Any, owned: int, rows: Any, panel: Any, words: Any, numbers: Any
) -> bool:
    """With block − rows rowsᵀ = L Lᴴ, the panel is the last rows of L⁻¹. False if there is no L."""
    syrk, potrf, trsm = routines
    words[4], words[5], words[6], words[7] = len(rows), owned, rows.shape[1], 0
    upper, left, plain, transposed = at(words, 0), at(words, 1), at(words, 2), at(words, 3)
    size, count, rank, info = at(words, 4), at(words, 5), at(words, 6), at(words, 7)
    one, minus_one = at(numbers, 0), at(numbers, 1)
    # To Fortran a row-major lower triangle is an upper one.
    if rank[0]:
        call(syrk, (upper, transposed, size, rank, minus_one, at(rows, 0), rank, one, block, size))
    call(potrf, (upper, size, block, size, info))
    for i in range(owned):
        panel[(i + 1) * len(rows) - owned + i] = 1
    call(trsm, (left, upper, plain, plain, size, count, one, block, size, panel, size))
    return info[0] == 0


@jit.parallel
def factor_groups(
    worker: int,
    workers: int,
    routines: Any,
    groups: Groups,
    offsets: Any,
    blocks: Any,
    diagonal: Any,
    factor: Any,
    eps: float,
    values: Any,
) -> int:
    """Write G's panels for `blocks + diag(diagonal) − F Fᵀ` over zeros. Nonzero if not definite."""
    words, numbers = np.empty(8, np.int64), np.empty(2, blocks.dtype)
    words[0], words[1], words[2], words[3] = _UPPER, _LEFT, _PLAIN, _TRANSPOSED
    numbers[0], numbers[1] = 1, -1
    first, last = jit.share(offsets.size - 1, worker, workers)
    for g in range(first, last):
        (members, size), block = neighbourhood(groups, g), at(blocks, offsets[g])
        for a in range(size):
            # Raising the diagonal by its rounding error lets a semidefinite block through.
            entry = block[a * (size + 1)] + diagonal[members[a]]
            block[a * (size + 1)] = entry * (1 + 4 * size * eps)
        rows, panel = _gather(members, size, factor), at(values, groups.panels[g])
        if not _factor_group(routines, block, groups.owned[g], rows, panel, words, numbers):
            return 1
    return 0


@jit.parallel
def group_products(
    worker: int, workers: int, groups: Groups, values: Any, x: Any, out: Any
) -> None:
    """Wᴴ W x for each panel W and one vector, with places in `out` for each group's members."""
    first, last = jit.share(groups.owned.size, worker, workers)
    buffer = np.empty(x.size, x.dtype)
    for g in range(first, last):
        (members, size), target = neighbourhood(groups, g), at(out, groups.starts[g])
        for a in range(size):
            buffer[a], target[a] = at(x, 0)[members[a]], 0
        for i in range(groups.owned[g]):
            row, total = at(values, groups.panels[g] + i * size), x.dtype.type(0)
            for a in range(size):
                total += row[a] * buffer[a]
            for a in range(size):
                target[a] += np.conj(row[a]) * total


@jit.inline
def _panel(groups: Groups, values: Any, g: int) -> Any:
    return values[groups.panels[g] : groups.panels[g + 1]].reshape(groups.owned[g], -1)


@jit.helper
def _conjugate(array: Any) -> None:
    if np.iscomplexobj(array):
        for i in range(array.size):
            at(array, i)[0] = np.conj(at(array, i)[0])


@jit.parallel
def group_block_products(
    worker: int, workers: int, groups: Groups, values: Any, x: Any, out: Any
) -> None:
    """`group_products` for a block, by BLAS."""
    first, last = jit.share(groups.owned.size, worker, workers)
    for g in range(first, last):
        (members, size), panel = neighbourhood(groups, g), _panel(groups, values, g)
        whitened = np.dot(panel, _gather(members, size, x))
        target = out[groups.starts[g] : groups.starts[g + 1]]
        _conjugate(whitened)
        np.dot(panel.T, whitened, target)
        _conjugate(target)


@jit.serial
def solve_in_place(groups: Groups, values: Any, block: Any) -> None:
    """block = G⁻¹ block."""
    for g in range(groups.owned.size):
        (members, size), panel = neighbourhood(groups, g), _panel(groups, values, g)
        for i in range(len(panel)):
            own = size - len(panel) + i
            line = at(block, members[own] * block.shape[1])
            for a in range(own):
                other, weight = at(block, members[a] * block.shape[1]), panel[i, a]
                for c in range(block.shape[1]):
                    line[c] -= weight * other[c]
            for c in range(block.shape[1]):
                line[c] /= panel[i, own].real
