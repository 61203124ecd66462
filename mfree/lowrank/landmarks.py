"""Choosing the points of a kernel's Nyström features, by randomly pivoted Cholesky.

Such a pivot is an even draw, accepted with the probability of its unexplained share of the
diagonal. So a random subset of the points does as well as all of them, if it has enough unexplained
to pay for the rejections.
"""

import numpy as np

from mfree.backends.cpu.threads import serial_blas
from mfree.lowrank.factor import Factor
from mfree.lowrank.sketches import PivotedSketch
from mfree.operators.kernel import Kernel

# For each landmark: points in the first subset, and the whole points' worth to be left unexplained.
_FIRST_POINTS, _ENOUGH = 16, 1.0


@serial_blas
def landmarks(K: Kernel, count: int, rng: np.random.Generator) -> np.ndarray:
    """Distinct indices. They are drawn evenly once nothing is left to explain."""
    order, size = rng.permutation(len(K.X)), _FIRST_POINTS * count
    while True:
        subset = order[: size if 3 * size < len(order) else None]
        part = Kernel(K.X[subset], kind=K.kind, lengthscale=K.lengthscale)
        sketch = PivotedSketch(Factor(part, part.dtype, count), rng)
        sketch.grow_to(count)
        unexplained = len(subset) - sketch.factor.squares.sum()
        if len(subset) == len(order) or unexplained >= _ENOUGH * count:
            break
        size = int(1.5 * size * _ENOUGH * count / max(unexplained, 1e-3))
    ranked = np.append(sketch.pivots, np.arange(count))
    return subset[ranked[np.sort(np.unique(ranked, return_index=True)[1])][:count]]
