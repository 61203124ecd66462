"""Bounds on the eigenvalues of a sparse matrix, with no product."""

from typing import Any

import numpy as np

from mfree.backends.cpu import jit
from mfree.backends.cpu.pointers import at


@jit.serial
def eigenvalue_bounds(
    bounds: Any, columns: Any, values: Any, added: Any, eps: float
) -> tuple[float, float, bool]:
    """Of a Hermitian CSR matrix plus a diagonal: below, above, and whether it is dominant.

    Gershgorin's bound is zero for a grid. But read the entries as conductances, and each row's
    surplus as one to the ground. Any path to the ground bounds a diagonal entry of the inverse by
    its resistance, and so their sum bounds 1/λ. Only paths through earlier rows are followed.
    """
    least, greatest, total, slack, is_dominant = np.inf, -np.inf, 0.0, 0.0, True
    indices, entries, resistances = at(columns, 0), at(values, 0), np.empty(len(added))
    for row in range(len(added)):
        centre, radius, strongest, onward = added[row], 0.0, 0.0, np.inf
        for p in range(bounds[row], bounds[row + 1]):
            if indices[p] == row:
                centre += entries[p].real
                continue
            size = abs(entries[p])
            radius += size
            if indices[p] < row and size > strongest:
                strongest, onward = size, resistances[indices[p]]
        surplus, rounding = centre - radius, 4 * eps * radius
        least, slack = min(least, surplus - rounding), max(slack, 2 * rounding)
        greatest = max(greatest, centre + radius + rounding)
        is_dominant &= surplus >= -rounding
        resistance = onward + 1 / strongest
        resistances[row] = min(resistance, 1 / surplus) if surplus > 0 else resistance
        total += resistances[row]
    return max(least, 1 / total - slack) if is_dominant else least, greatest, is_dominant
