"""Taking in a public function's operator: converting it, and probing what cannot be trusted."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mfree.backends.space import Block, Space
from mfree.core.monitor import Monitor
from mfree.operators.algebra import scale
from mfree.operators.base import Operator, real_dtype
from mfree.operators.convert import asoperator
from mfree.operators.diagonal import DiagonalOperator
from mfree.operators.views import Counted

_LOOSEST = 1e-2  # beyond this, an unrelated adjoint could pass by chance
# Beside their own size, small rows may carry much rounding from large ones, as in a difference.
_AMONG_SMALL_ROWS = 1e-3
_SAMPLED_ROWS = 64

Times = Callable[[Block], Block]


def watched(A: Any, monitor: Monitor, *, square: bool = False, **options: Any) -> Counted:
    """The user's `A` as an operator whose products the monitor counts."""
    operator = asoperator(A, **options)
    if operator is not A:
        monitor.products += operator.first_calls
    if square and operator.shape[0] != operator.shape[1]:
        raise ValueError(f"{monitor.name} needs a square A; its shape is {operator.shape}")
    return Counted(operator, monitor)


def norm_estimate(A: Operator, steps: int = 4) -> float:
    """A lower bound on ‖A‖₂, by power iteration on AᴴA. It is rarely below half of it."""
    block, size = A.domain.random(1, A.dtype, np.random.default_rng(0)), 0.0
    A.domain.scale(block, 1 / A.domain.norms(block))
    for step in range(steps):
        block, space = (
            (A.adjoint_times(block), A.domain) if step % 2 else (A.times(block), A.codomain)
        )
        if (size := float(space.norms(block)[0])) == 0:
            break
        space.scale(block, 1 / size)
    return size


def normalised(A: Counted, least: float = 0.0) -> tuple[Counted, float, float]:
    """A / unit, of a size whose powers neither overflow nor vanish; the unit; and that size.

    An A below `least` counts as that large.
    """
    size = norm_estimate(A, 1)
    if not math.isfinite(size):
        raise ValueError(f"products with A overflow {A.dtype}; scale A down")
    exponent = math.frexp(max(size, least))[1]
    if abs(exponent) <= np.finfo(A.dtype).maxexp // 24:
        return A, 1.0, size
    unit = math.ldexp(1, min(max(exponent, -1020), 1020))
    return A.replaced(scale(A.operator, 1 / unit)), unit, size / unit


def is_hermitian(A: Operator, monitor: Monitor) -> bool:
    return A.is_surely_hermitian() or not _mismatch(A, A.times, monitor)


def require_hermitian(A: Operator, monitor: Monitor) -> None:
    if not is_hermitian(A, monitor):
        advice = ". If it is a product BᴴB, check B's rmatvec" if A.semidefinite else ""
        raise ValueError(f"A is not Hermitian, which {monitor.name} needs{advice}")
    if isinstance(A, Counted):
        A.is_own_adjoint = True


def require_adjoint(A: Operator, monitor: Monitor) -> None:
    if not A.trusted and (mismatch := _mismatch(A, A.adjoint_times, monitor)):
        fault = "A is not Hermitian" if A.hermitian else "rmatvec is not the adjoint of A"
        raise ValueError(f"{fault}: a random probe is off by {mismatch:.1e} of its size")


def typical_size(space: Space, column: Block) -> float:
    """About the lower quartile of a column's nonzero magnitudes, from a sample; or infinity."""
    rows = np.arange(0, space.size, space.size // _SAMPLED_ROWS | 1)
    sizes = np.abs(space.rows(column, rows)[:, 0])
    sizes.sort()
    count = int(np.count_nonzero(sizes))
    # A few entries may be rounding errors, so a short column gives its median.
    return float(sizes[max(count // 4, min(count // 2, 12)) - count]) if count else math.inf


def definite_diagonal(A: Operator) -> Block | None:
    """The known diagonal, if it is all of one sign, which rounding errors would not be."""
    if A.shape[0] != A.shape[1] or (diagonal := A.known_diagonal()) is None:
        return None
    lowest, highest = A.domain.extremes(diagonal)
    return diagonal if lowest > 0 or highest < 0 else None


class _Probe(NamedTuple):
    """For Gaussian x and y, yᴴ(Ax) and (Aᴴy)ᴴx differ by about the error's Frobenius norm."""

    forward: Block
    backward: Block
    size: float
    mismatch: float  # relative, and 0 if it is within tolerance
    noise: float  # between two products with one vector, if that explains the mismatch

    @classmethod
    def of(cls, A: Operator, times: Times, adjoint_times: Times, tolerance: float) -> "_Probe":
        rng = np.random.default_rng(0)  # its own stream: a check must not change the result
        x, y = (space.random(1, A.dtype, rng) for space in (A.domain, A.codomain))
        forward, backward = times(x), adjoint_times(y)
        size = float(max(A.codomain.norms(forward)[0], A.domain.norms(backward)[0]))
        if not math.isfinite(size):
            raise ValueError(f"products with A overflow {A.dtype}; scale A down")
        mismatch = abs(A.codomain.dots(y, forward)[0] - A.domain.dots(backward, x)[0])
        if mismatch <= tolerance * size:
            return cls(forward, backward, size, 0.0, 0.0)
        noise = 0.0
        repeats = (A.codomain, forward, times(x)), (A.domain, backward, adjoint_times(y))
        for space, first, second in repeats:
            space.update(second, 1, first, -1)
            noise = max(noise, space.norms(second)[0])
        return cls(
            forward, backward, size, mismatch / size, (noise > mismatch / 100) * noise / size
        )


def _mismatch(A: Operator, adjoint_times: Times, monitor: Monitor) -> float:
    """The relative error of an adjoint, or 0 if it is within tolerance."""
    eps, excused = float(np.finfo(A.dtype).eps), min(monitor.rtol or 0, _LOOSEST)
    tolerance = max(math.sqrt(eps), excused)
    probe = _Probe.of(A, A.times, adjoint_times, tolerance)
    if probe.noise:
        raise ValueError(
            "A is not deterministic: two products with one vector differ by "
            f"{probe.noise:.1e} of their size. Fix its random seed, or loosen rtol"
        )
    if probe.mismatch:
        return probe.mismatch

    # A few large entries hide a fault in all the others. Then probe again, with those scaled down.
    sides = [(A.codomain, probe.forward), (A.domain, probe.backward)]
    if probe.size < 100 * min(typical_size(*side) * side[0].size ** 0.5 for side in sides):
        return 0.0
    if (diagonal := definite_diagonal(A)) is not None:
        sides = [(A.codomain, diagonal), (A.domain, diagonal)]
    excess = probe.size / min(typical_size(*side) * side[0].size ** 0.5 for side in sides)
    # With no diagonal to vouch for them, the small rows may be nothing but the others' errors.
    errors = 0.0 if diagonal is not None else max(1000 * eps, excused) * excess
    finer = max(_AMONG_SMALL_ROWS, excused, errors)
    if finer >= min(tolerance * excess / 10, 1):
        return 0.0
    left, right = (_levelling(*side, A.dtype).times for side in sides)
    probe = _Probe.of(
        A, lambda x: left(A.times(right(x))), lambda y: right(adjoint_times(left(y))), finer
    )
    return 0.0 if probe.noise else probe.mismatch


def _levelling(space: Space, sizes: Block, dtype: np.dtype) -> Operator:
    """Weights that, applied on both sides, bring large entries down to the typical size."""
    double = np.dtype(np.float64)
    ratios = space.copy(space.map("abs", sizes), double)
    space.update(ratios, 1 / typical_size(space, sizes), space.constant(1, double), 1)
    weights = space.map("reciprocal", space.map("sqrt", ratios))
    return DiagonalOperator(space, space.copy(weights, real_dtype(dtype)))
