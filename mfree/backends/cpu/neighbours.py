"""Neighbourhoods for the sparse inverse factor: finding near points, and choosing among them."""

from itertools import pairwise
from typing import Any

import numpy as np

from mfree.backends.cpu import jit
from mfree.backends.cpu.pointers import at
from mfree.backends.cpu.profiles import apply_profile
from mfree.backends.cpu.simd import any_below, store, width, zero_registers
from mfree.backends.cpu.threads import workers_for
from mfree.backends.cpu.tiles import TILE, outer_products, to_panels
from mfree.backends.cpu.triangular import Groups, neighbourhood

_QUERIES = 16 * TILE  # between two returns to Python


@jit.inline
def _offer(scores: Any, members: Any, count: int, score: Any, member: int) -> None:
    """Insert into the `count` lowest scores so far, which are kept ascending."""
    place = count - 1
    while place > 0 and scores[place - 1] > score:
        scores[place], members[place] = scores[place - 1], members[place - 1]
        place -= 1
    scores[place], members[place] = score, member


@jit.inline
def _offer_pack(pack: Any, i: int, j: int, spare: Any, scores: Any, found: Any, count: int) -> None:
    best = at(scores, i * count)
    if any_below(pack, best[count - 1]):
        store(pack, spare)
        for lane in range(min(width(pack), i - j)):
            if spare[lane] < best[count - 1]:
                _offer(best, at(found, i * count), count, spare[lane], j + lane)


@jit.helper
def _search_tile(down: int, left: Any, right: Any, scores: Any, found: Any, spare: Any) -> None:
    depth, count, span = left.shape[1], scores.shape[1], width(zero_registers(left, 3))
    state = at(spare, 0), at(scores, 0), at(found, 0), count
    for across in range(down + 1):
        for i in range(0, TILE, 4):
            x, row = at(left, down * depth * TILE + i), down * TILE + i
            for j in range(0, TILE, span):
                y, column = at(right, across * depth * TILE + j), across * TILE + j
                s0, s1, s2, s3 = outer_products(x, 1, TILE, y, depth)
                _offer_pack(s0, row, column, *state)
                _offer_pack(s1, row + 1, column, *state)
                _offer_pack(s2, row + 2, column, *state)
                _offer_pack(s3, row + 3, column, *state)


@jit.parallel
def _search(
    worker: int, workers: int, first: int, last: int, left: Any, right: Any, scores: Any, found: Any
) -> None:
    for down in range(first + worker, last, workers):
        _search_tile(down, left, right, scores, found, np.empty(TILE, left.dtype))


def _by_exhaustion(points: np.ndarray, count: int, wanted: range) -> np.ndarray:
    # x's neighbours have the least ‖y‖²/2 − x·y: one inner product of slightly longer vectors.
    halves = np.einsum("ij,ij->i", points, points)[:, None] / 2
    left = to_panels(np.hstack([-points, np.ones_like(halves)]))
    right = to_panels(np.hstack([points, halves]))
    top, end = wanted.start // TILE, -(-wanted.stop // TILE)
    scores = np.empty((end * TILE, count))  # rows above the wanted ones never take up memory
    found = np.empty(scores.shape, np.int32)
    scores[top * TILE :], found[top * TILE :] = np.inf, -1
    workers = workers_for(_exhaustion_cost(*points.shape))
    step = max(_QUERIES // TILE, 2 * workers)
    for first in range(top, end, step):
        _search(workers, first, min(first + step, end), left, right, scores, found)
    return found[wanted.start : wanted.stop]


def _by_tree(points: np.ndarray, count: int, levels: list[int], wanted: range) -> np.ndarray:
    from scipy.spatial import KDTree

    found = np.full((len(wanted), count), -1, np.int32)
    for start, end in pairwise(levels):
        first, last = max(start, wanted.start), min(end, wanted.stop)
        if first < last:
            tree, ranks = KDTree(points[:end], balanced_tree=False), range(1, min(count, end) + 1)
            workers = workers_for(_tree_cost(last - first, points.shape[1]))
            near = tree.query(points[first:last], ranks, workers=workers)[1]
            found[first - wanted.start : last - wanted.start, : len(ranks)] = near
    return found


def _exhaustion_cost(n: int, dimension: int) -> float:
    return n * (n * (1.5 * dimension + 8) + 1e6)


def _tree_cost(n: int, dimension: int) -> float:
    return n * 9e5 * 1.6 ** min(max(dimension - 2, 0), 40)


def search_cost(n: int, dimension: int) -> float:
    return min(_exhaustion_cost(n, dimension), _tree_cost(n, dimension))


def nearest(points: np.ndarray, count: int, levels: list[int], wanted: range) -> np.ndarray:
    """For each wanted point `count` near ones, nearest first, or −1; none from a later level."""
    if _exhaustion_cost(*points.shape) <= _tree_cost(*points.shape):
        return _by_exhaustion(points, count, wanted)
    return _by_tree(points, count, levels, wanted)


@jit.serial
def elect(edges: Any, bounds: Any, candidates: Any, votes: Any, limit: int) -> tuple[Any, Any]:
    """Each group's neighbourhood: the earlier rows for which its own vote most, then its own.

    Group g owns the rows from `edges[g]` to `edges[g + 1]`; their votes are in compressed rows.
    """
    starts = np.zeros(edges.size, np.int64)
    members = np.empty(edges[-1] + min(limit * edges.size, candidates.size), np.int32)
    tally = np.zeros(edges[-1])
    for g in range(edges.size - 1):
        first, last, count = edges[g], edges[g + 1], 0
        seen = np.empty(bounds[last] - bounds[first], np.int32)
        for p in range(bounds[first], bounds[last]):
            if 0 <= candidates[p] < first and votes[p] > 0:
                if tally[candidates[p]] == 0:
                    seen[count], count = candidates[p], count + 1
                tally[candidates[p]] += votes[p]
        scores, end = np.full(min(count, limit), np.inf), starts[g] + min(count, limit)
        for i in range(count):
            if count <= limit:
                members[starts[g] + i] = seen[i]
            elif -tally[seen[i]] < scores[-1]:
                _offer(scores, at(members, starts[g]), limit, -tally[seen[i]], seen[i])
            tally[seen[i]] = 0
        for row in range(first, last):
            members[end], end = row, end + 1
        starts[g + 1] = end
    return starts, members[: starts[-1]]


@jit.helper
def _add_kernel_block(
    members: Any, size: int, points: Any, scale: float, profile: int, block: Any
) -> None:
    coordinates, line = np.empty((points.shape[1], size)), np.zeros(size + TILE)
    for a in range(size):
        for p in range(points.shape[1]):
            coordinates[p, a] = points[members[a], p]
    for a in range(size):
        line[: a + 1] = 0
        for p in range(points.shape[1]):
            others, own = at(coordinates, p * size), coordinates[p, a]
            for b in range(a + 1):
                line[b] += (own - others[b]) ** 2
        apply_profile(profile, at(line, 0), a + 1)
        for b in range(a + 1):
            block[a * size + b] += scale * line[b]


@jit.parallel
def add_kernel(
    worker: int,
    workers: int,
    groups: Groups,
    offsets: Any,
    points: Any,
    scale: float,
    blocks: Any,
    profile: int,
) -> None:
    """Add a kernel's entries between scaled points to the submatrices of `triangular`."""
    first, last = jit.share(offsets.size - 1, worker, workers)
    for g in range(first, last):
        members, size = neighbourhood(groups, g)
        _add_kernel_block(members, size, points, scale, profile, at(blocks, offsets[g]))
