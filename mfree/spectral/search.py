"""Driving a subspace until its wanted Ritz pairs have converged."""

import math
from collections.abc import Callable

import numpy as np

from mfree.core.costs import decomposition_cost
from mfree.krylov.subspace import Ritz, Subspace
from mfree.spectral.effort import Effort
from mfree.spectral.target import Target

# Room for the rounding that the recomputed residual will show.
_SAFETY = 0.8
_FASTEST_GAIN = 30.0  # that a step is expected to make


def converge(
    subspace: Subspace,
    target: Target,
    effort: Effort,
    goes_on: Callable[[float], bool],
    k: int,
) -> tuple[Ritz, int]:
    """The last Ritz pairs, and how many are wanted. `goes_on` hears the residual of each step."""
    is_triplets = subspace.is_triplets
    unchecked, distance, residual, width = 0, 1.0, 1.0, subspace.width
    likely_gain = _FASTEST_GAIN
    capacity, cost = k + effort.margin(k, width), effort.step(2 * k, width)
    while True:
        subspace.step()
        size, ritz = subspace.size, None
        is_full = size + subspace.width > capacity or subspace.is_complete
        # The projected problem is solved when the last look leaves convergence possible, and the
        # steps in between have made it affordable.
        unchecked, look = unchecked + 1, decomposition_cost(size)
        gain = _FASTEST_GAIN if cost > 8 * look else likely_gain
        is_possible = math.log(distance, gain) < unchecked or cost > 50 * look
        is_due = size >= k and is_possible and unchecked * cost >= look
        if is_full or is_due or subspace.is_guided:
            ritz, before = subspace.ritz(target.order), distance
            target.note(ritz.values)
            if k != (k := target.count(ritz.values)):
                capacity = max(capacity, k + effort.margin(k, width))
                is_full = size + subspace.width > capacity
            values = ritz.values[:k]
            goals = target.goals(values) * (_SAFETY * 2**0.5 if is_triplets else _SAFETY)
            distances = ritz.residuals[:k] / np.maximum(goals, 1e-300)
            if subspace.left is not None and not target.is_outer:
                # The left vector of a zero is found separately.
                distances[values < target.floor / 4] = 0
            distance = float(np.clip(distances.max(), 1e-300, 1e300))
            # Convergence speeds up, so the next steps may gain twice the digits that these did.
            seen = (before / distance) ** (1 / unchecked) if before > distance else _FASTEST_GAIN
            likely_gain, unchecked = min(max(min(seen, 1e3) ** 2, 1.5), _FASTEST_GAIN), 0
            residual = distance * max(target.rtol, target.eps)
            is_done = distance <= 1 or subspace.is_complete
        if (not goes_on(residual) or (ritz is not None and is_done)) and size >= k:
            return ritz or subspace.ritz(target.order), k
        if ritz is not None:
            subspace.aim(ritz, distances)
            if is_full and size > k:
                subspace.restart(ritz, min(k + int((capacity - k) * subspace.kept_share), size))
