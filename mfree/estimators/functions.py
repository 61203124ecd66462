"""The `f` of `trace`, `diagonal` and `funm_multiply`: checked, and evaluated on eigenvalues."""

from collections.abc import Callable
from typing import Any

import numpy as np

from mfree.core.checks import check_choice
from mfree.krylov.cg import curvature_noise

_NAMED: dict[str, Any] = {"inv": np.reciprocal, "log": np.log, "exp": np.exp, "sqrt": np.sqrt}


class Function:
    """`λ ↦ f(λ + further)`, with eigenvalues on the first axis, then shifts, then f's own axes."""

    def __init__(self, f: Any, further: Any = 0.0) -> None:
        self._f: Callable[..., Any] = f if callable(f) else _NAMED[check_choice(f, "f", _NAMED)]
        self.further = np.asarray(further)
        self.name: str | None = None if callable(f) else f

    def unchecked(self, nodes: np.ndarray) -> np.ndarray:
        points = np.add.outer(nodes, self.further)
        with np.errstate(all="ignore"):
            values = np.asarray(self._f(points.ravel()))
        if values.shape[:1] != (points.size,) or values.dtype.kind not in "biufc":
            raise ValueError(
                "f must give numbers with one row for each eigenvalue, but for "
                f"{points.size} of them it gave {values.dtype} of shape {values.shape}"
            )
        shape = points.shape + values.shape[1:]
        return values.reshape(shape).astype(np.promote_types(values.dtype, np.float64), copy=False)

    def __call__(self, nodes: np.ndarray) -> np.ndarray:
        values = self.unchecked(nodes)
        if not (is_finite := np.isfinite(values)).all():
            node = nodes[np.argwhere(~is_finite)[0, 0]]
            fault = "is singular" if node == 0 else f"has a spectrum that reaches {node:.6g}"
            raise ValueError(f"A + shift {fault}, and f is not finite there")
        return values

    def sensitivities(self, nodes: np.ndarray, values: np.ndarray, noise: Any) -> np.ndarray:
        """How far the values may be off, for nodes that are known to within `noise`."""
        with np.errstate(all="ignore"):
            changes = np.abs(self.unchecked(nodes + noise) - values)
        return np.where(np.isfinite(changes), changes, 0) + 4e-16 * np.abs(values)

    def where_defined(self, points: np.ndarray, halvings: int = 6) -> np.ndarray:
        """A row for each of these points, stretches of which may lie where f raises an error."""
        if not len(points):
            return np.empty((0, 1))
        try:
            return self.unchecked(points).reshape(len(points), -1)
        except (ValueError, ArithmeticError) as error:
            if not halvings or len(points) == 1:
                return np.full((len(points), 1), np.inf if type(error) is OverflowError else np.nan)
        halves = [self.where_defined(half, halvings - 1) for half in np.array_split(points, 2)]
        width = max(half.shape[1] for half in halves)
        return np.concatenate([np.broadcast_to(half, (len(half), width)) for half in halves])


def snapped(nodes: np.ndarray, noise: Any, size: int, dtype: np.dtype) -> np.ndarray:
    """With exact zeros where rounding alone may have moved a zero, to either side."""
    below = noise * max(curvature_noise(size, dtype) / float(np.finfo(dtype).eps) / 8, 1)
    return np.where((nodes <= noise) & (nodes >= -below), 0.0, nodes)
