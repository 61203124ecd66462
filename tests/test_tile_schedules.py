"""How a kernel's tiles are shared among threads and ranks. No MPI is needed."""

from itertools import product

import numpy as np
import pytest

from mfree.backends.cpu import kernel
from mfree.backends.mpi.regions import closed_up, region_of


def tiles_of(top, end, left, right):
    return [pair for pair in product(range(top, end), range(left, right)) if pair[0] <= pair[1]]


@pytest.mark.parametrize("mirror", [True, False])
@pytest.mark.parametrize(
    ("tiles", "workers", "most"), [(7, 1, 1000), (7, 3, 4), (40, 2, 9), (9, 1, 1)]
)
def test_schedules_cover_each_tile_once_without_conflicts(mirror, tiles, workers, most):
    visits = np.zeros((tiles, tiles), int)
    for jobs in kernel.schedule(tiles, tiles, mirror, workers, most):
        writers = np.zeros(tiles, int)
        for top, bottom, left, right in jobs:
            visits[top:bottom, left:right] += 1
            writers[list({*range(top, bottom), *(range(left, right) if mirror else ())})] += 1
        assert writers.max() <= 1
    needed = visits[np.triu_indices(tiles)] if mirror else visits
    assert (needed == 1).all()


@pytest.mark.parametrize(("ranks", "tiles"), [(1, 4), (2, 1), (5, 3), (7, 40), (64, 300)])
def test_regions_cover_the_upper_triangle_once(ranks, tiles):
    covered = []
    for rank in range(ranks):
        region = region_of(rank, ranks, tiles)
        touched, closed = closed_up(region)
        assert [(touched[a], touched[b]) for a, b in tiles_of(*closed)] == tiles_of(*region)
        covered += tiles_of(*region)
        if ranks == 64:
            assert len(tiles_of(*region)) <= 1.06 * tiles * (tiles + 1) / 2 / ranks
            assert len(touched) <= 1.15 * tiles * (2 / ranks) ** 0.5
    assert sorted(covered) == tiles_of(0, tiles, 0, tiles)


@pytest.mark.parametrize("region", [(0, 9, 0, 9), (0, 4, 4, 11), (0, 7, 3, 12), (0, 8, 5, 8)])
@pytest.mark.parametrize(("workers", "most"), [(1, 1000), (1, 5), (2, 1000), (3, 4)])
def test_threads_in_a_region_never_write_to_the_same_rows(region, workers, most):
    covered = []
    for jobs in kernel._region_schedule(region, workers, most):
        touched = np.concatenate([np.unique(tiles_of(*job)) for job in jobs])
        assert len(touched) == len(set(touched))
        covered += [pair for job in jobs for pair in tiles_of(*job)]
    assert sorted(covered) == tiles_of(*region)
