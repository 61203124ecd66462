"""Kernel matrices, formed tile by tile and never stored."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from mfree.backends.array_api.devices import device_of
from mfree.backends.cpu.kernel import Points, Region, TiledKernel, entry_cost
from mfree.backends.cpu.profiles import FrozenFunction, Profile
from mfree.backends.cpu.slopes import LengthscaleDerivatives
from mfree.backends.cpu.space import CpuSpace
from mfree.backends.radial import RADIAL_FUNCTIONS
from mfree.core.checks import as_floats, check_array, check_choice, check_real
from mfree.operators.base import Operator
from mfree.operators.local import NearbyPoints


class Kernel(Operator):
    """The matrix `variance · f(‖(x − y) / lengthscale‖)` between two sets of points.

    Args:
        X: The points of the rows, `(n, d)`, or `(n,)` on a line. Their dtype is the operator's.
            PyTorch tensors or CuPy arrays make an operator on that device's vectors.
        Y: The points of the columns. By default `X`, which makes the matrix symmetric.
        kind: `"gaussian"`, which is `exp(−r²/2)`; `"matern12"`, `"matern32"` or `"matern52"`; or
            your own `f(r)`, a pure function written with NumPy or `math`. The variables that it
            reads keep the values that they have now.
        lengthscale: One positive number, or one for each column of `X`.
        variance: A positive factor on every entry.
    """

    def __new__(cls, X: Any = None, Y: Any = None, **options: Any) -> "Kernel":
        if cls is Kernel and (device_of(X) or device_of(Y)):
            from mfree.operators.device_kernel import DeviceKernel  # which derives from this class

            cls = DeviceKernel
        return super().__new__(cls)

    def __init__(
        self,
        X: Any,
        Y: Any = None,
        *,
        kind: str | Callable[..., Any] = "gaussian",
        lengthscale: Any = 1.0,
        variance: float = 1.0,
    ) -> None:
        self.X = _points(X, "X")
        self.Y = self.X if Y is None or Y is X else _points(Y, "Y")
        dimension = self.X.shape[1]
        if self.Y.shape[1] != dimension:
            raise ValueError(f"X has {dimension} columns, but Y has {self.Y.shape[1]}")
        self._kind = (
            FrozenFunction(kind) if callable(kind) else check_choice(kind, "kind", RADIAL_FUNCTIONS)
        )
        self.lengthscale = _lengthscales(lengthscale, dimension)
        self._lengthscale_shape = np.shape(lengthscale)
        self.variance = check_real(variance, "variance")
        if self.variance <= 0:
            raise ValueError(f"variance must be positive, not {variance}")
        dtype = np.promote_types(self.X.dtype, self.Y.dtype)
        super().__init__(CpuSpace(len(self.X)), CpuSpace(len(self.Y)), dtype)
        self.hermitian = self.Y is self.X
        self.semidefinite = self.hermitian and not callable(kind)
        self._by_dtype: dict[np.dtype, TiledKernel] = {}
        self._local: NearbyPoints | None = None

    @property
    def kind(self) -> str | Callable[..., Any]:
        return self._kind if isinstance(self._kind, str) else self._kind.function

    def __getstate__(self) -> dict[str, Any]:
        # Compiled code stays in its process.
        return {**super().__getstate__(), "_by_dtype": {}, "_local": None}

    def _require_same_function(self) -> None:
        if not isinstance(self._kind, str):
            self._kind.require_unchanged()

    def _profile(self, dtype: np.dtype) -> Profile:
        self._require_same_function()
        return Profile(self.kind, dtype)

    def _centre(self) -> np.ndarray:
        # The median, so that outliers do not push every other point far from the origin.
        return np.median(self.X[:: 1 + len(self.X) // 1024], axis=0).astype(np.float64)

    def _tiled(self, dtype: np.dtype) -> TiledKernel:
        if dtype not in self._by_dtype:
            weights, centre = 1 / self.lengthscale, self._centre()
            rows = Points.prepare(self.X, centre, weights, dtype)
            columns = rows if self.hermitian else Points.prepare(self.Y, centre, weights, dtype)
            profile = self._profile(dtype)
            self._by_dtype[dtype] = TiledKernel(
                rows, columns, weights.astype(dtype), profile, self.variance
            )
        elif self._by_dtype[dtype].profile.calls_python:
            self._require_same_function()
        return self._by_dtype[dtype]

    def _checked(self, result: np.ndarray, x: Any = 0.0) -> None:
        if callable(self.kind) and not np.isfinite(result).all() and np.isfinite(x).all():
            name = getattr(self.kind, "__name__", "")
            raise ValueError(
                f"the kernel's function {name} gave NaN or infinity; check it at r = 0"
            )

    def _apply(self, x: np.ndarray, out: np.ndarray) -> None:
        self._tiled(x.dtype).multiply(x, out)
        self._checked(out, x)

    def _apply_adjoint(self, x: np.ndarray, out: np.ndarray) -> None:
        tiled = self._tiled(x.dtype)
        replace(tiled, rows=tiled.columns, columns=tiled.rows).multiply(x, out)
        self._checked(out, x)

    def apply_region(self, x: np.ndarray, out: np.ndarray, region: Region) -> None:
        """The product with only a region's tiles of a symmetric kernel, and their mirror images."""
        self._tiled(x.dtype).multiply(x, out, region)
        self._checked(out, x)

    def cost(self, columns: float) -> float:
        uses = 2 if self.hermitian else 1
        each = entry_cost(self.X.shape[1], uses * columns, self.dtype.itemsize)
        return self.shape[0] * self.shape[1] / uses * each

    def column_cost(self) -> float:
        return self.shape[0] * entry_cost(self.X.shape[1], 8, self.dtype.itemsize)

    def local(self) -> NearbyPoints | None:
        if self.hermitian and self._local is None:
            double = np.dtype(np.float64)
            profile = self._tiled(double).profile if self.dtype == double else self._profile(double)
            points = (self.X - self._centre()) / self.lengthscale
            self._local = NearbyPoints(points, profile, self.variance)
        return self._local

    def lengthscale_derivatives(self) -> LengthscaleDerivatives:
        return LengthscaleDerivatives(self._tiled(np.dtype(np.float64)), self._lengthscale_shape)

    def known_diagonal(self) -> np.ndarray | None:
        if not self.hermitian:
            return None
        at_zero = np.full((1, 1), self.variance, self.dtype)
        if callable(self.kind):
            tiled = self._tiled(self.dtype)
            point = tiled.rows.take(np.zeros(1, int))
            replace(tiled, rows=point, columns=point).copy_to(at_zero)
            self._checked(at_zero)
        return self.domain.constant(at_zero[0, 0], self.dtype)

    def read_columns(self, indices: np.ndarray, out: np.ndarray) -> None:
        self._read(self._tiled(out.real.dtype).columns.take(indices), out)

    def read_columns_at(self, points: np.ndarray, out: np.ndarray) -> None:
        """Write to a basis the columns that these points would have, if they were among `Y`."""
        prepared = Points.prepare(points, self._centre(), 1 / self.lengthscale, out.real.dtype)
        self._read(prepared, out)

    def _read(self, points: Points, out: np.ndarray) -> None:
        entries = out if out.dtype.kind != "c" else np.empty_like(out.real)
        tiled = self._tiled(entries.dtype)
        replace(tiled, rows=points, columns=tiled.rows).copy_to(entries.T)
        self._checked(entries)
        if entries is not out:
            out[...] = entries


def _points(values: Any, name: str) -> np.ndarray:
    points = check_array(values, name, ndim=[1, 2])
    if points.dtype.kind == "c":
        raise TypeError(f"{name} must hold real coordinates, not {points.dtype}")
    return np.array(points.reshape(len(points), -1), order="C")


def _lengthscales(values: Any, dimension: int) -> np.ndarray:
    scales = as_floats(values, "lengthscale")
    if scales.shape not in ((), (1,), (dimension,)):
        wanted = f"one number, or one for each of the {dimension} columns"
        raise ValueError(f"lengthscale must be {wanted}; its shape is {scales.shape}")
    if scales.dtype.kind == "c" or not (scales > 0).all():
        raise ValueError(f"lengthscale must be positive, not {values}")
    return np.broadcast_to(scales, dimension).astype(np.float64)
