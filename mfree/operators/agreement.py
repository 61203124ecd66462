"""Whether a user's product with many vectors agrees with their product with one."""

import math
from collections.abc import Callable

import numpy as np

from mfree.backends.space import Block, Space

# A `matmat` that is further than this from being linear is wrong, and not just inexact.
_MOST_NOISE = 1e-3

Times = Callable[[Block], Block]


def disagreement(
    singly: Times,
    together: Times,
    source: Space,
    target: Space,
    dtype: np.dtype,
    x: Block,
    out: Block,
) -> float:
    """Their relative difference, or 0 if it is noise. `out` is `together(x)`."""
    rng = np.random.default_rng(0)

    def size(block: Block) -> float:
        return float(target.norms(block).max())

    def distance(first: Block, second: Block) -> float:
        target.update(first, 1, second, -1)
        return size(first)

    tolerance = math.sqrt(max(np.finfo(x.dtype).eps, np.finfo(dtype).eps))
    mixture = rng.standard_normal((x.shape[1], 1))
    expected = singly(source.combination(x, mixture))
    if not distance(target.combination(out, mixture), expected) < tolerance * size(expected):
        # The block may hold null vectors, or the functions be inexact. On u, v and u + v, how
        # far each is from linear shows that.
        u_v_sum = np.array([[1.0, 0, 1], [0, 1, 1]])
        probes = source.combination(source.random(2, dtype, rng), u_v_sum)
        one, many = singly(probes), together(probes)
        scale, defect = max(size(one), size(many)), np.array([[1.0], [1], [-1]])
        own, other = (size(target.combination(images, defect)) for images in (one, many))
        noise = own + min(other, _MOST_NOISE * scale)
        if (gap := distance(many, one)) > max(tolerance * scale, 10 * noise):
            return gap / scale
    return 0.0
