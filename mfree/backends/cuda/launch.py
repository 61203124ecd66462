"""Laying out points and vectors for the CUDA kernels, and launching those."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from numba import cuda

from mfree.backends.array_api.devices import Device
from mfree.backends.cuda import fused

# Enough to hide the cost of a launch, and little enough to return to Python many times a second.
_ENTRIES_PER_LAUNCH = 1 << 30
_MOST_SUMS = 1 << 25  # numbers in the slots, unless one slot is larger
_FEWEST_BLOCKS = 128  # below which Numba warns. Spare blocks return at once
_THREADS_FOR_COLUMNS = 128


def _kernels(kind: Any, dtype: np.dtype, geometry: fused.Geometry, is_isotropic: bool) -> Any:
    radial = fused.radial_function(kind, dtype)
    product = fused.product_kernel(radial, dtype, geometry, is_isotropic)
    return product, fused.columns_kernel(radial, dtype)


# A user's function is compiled anew for each matrix, since that freezes the globals it reads.
_built_in_kernels = cache(_kernels)


class FusedKernel:
    """`variance · f(‖(x − y) / lengthscale‖)` on one GPU, in one precision."""

    def __init__(
        self,
        device: Device,
        dtype: np.dtype,
        X: np.ndarray,
        Y: np.ndarray,
        kind: str | Callable[..., Any],
        lengthscale: np.ndarray,
        variance: float,
    ) -> None:
        self._device, self._dtype, self._variance = device, dtype, variance
        self._geometry = geometry = fused.GEOMETRIES[dtype]
        # Scaling by powers of two rounds nothing, so the differences of near points stay exact.
        # The weights apply what is left of the lengthscales, to the squares.
        fractions, exponents = np.frexp(1 / lengthscale)
        self._weights = device.from_host(fractions**2, dtype)

        def laid_out(points: np.ndarray) -> Any:
            # Padding repeats a real point, so a user's function sees only distances that occur.
            padding = ((0, 0), (0, -len(points) % geometry.tile))
            return device.from_host(np.pad(np.ldexp(points, exponents).T, padding, "edge"), dtype)

        self._x = laid_out(X)
        self._y = self._x if Y is X else laid_out(Y)
        kernels = _built_in_kernels if isinstance(kind, str) else _kernels
        self._product, self._columns = kernels(kind, dtype, geometry, not np.ptp(fractions))

    def _launch(self, kernel: Any, blocks: int, threads: int, *arguments: Any) -> None:
        """On the library's own stream, and so in order with its work on the same arrays."""
        device = self._device
        with cuda.gpus[device.gpu]:
            stream = cuda.external_stream(address) if (address := device.stream()) else 0
            views = [
                cuda.as_cuda_array(a, sync=False) if hasattr(a, "__cuda_array_interface__") else a
                for a in arguments
            ]
            kernel[max(blocks, _FEWEST_BLOCKS), threads, stream](*views)

    def _zeros(self, *shape: int) -> Any:
        device = self._device
        return device.xp.zeros(shape, dtype=device.dtype(self._dtype), device=device.handle)

    def multiply(self, block: Any, out: Any, adjoint: bool) -> None:
        """out = K · block, or Kᵀ · block, for real arrays of the device."""
        x, y = (self._y, self._x) if adjoint else (self._x, self._y)
        is_symmetric, columns, tile = x is y, block.shape[1], self._geometry.tile
        vectors = self._zeros(columns, y.shape[1])
        vectors[:, : len(block)] = block.T

        down, across = x.shape[1] // tile, y.shape[1] // tile
        steps = across // 2 + 1 if is_symmetric else across
        slot = 1 + is_symmetric, columns, down * tile
        slots = (
            min(steps, _ENTRIES_PER_LAUNCH // (down * tile**2), _MOST_SUMS // math.prod(slot)) or 1
        )
        sums = self._zeros(slots, *slot)
        for first in range(0, steps, slots):
            count = min(slots, steps - first)
            arguments = x, y, self._weights, vectors, sums, first, count, is_symmetric
            self._launch(self._product, count * down, self._geometry.side**2, *arguments)
        out[...] = self._variance * self._device.xp.sum(sums, axis=(0, 1))[:, : len(out)].T

    def read_columns(self, indices: np.ndarray, out: Any) -> None:
        """Write those columns to the rows of a row-major array."""
        chosen = self._device.from_host(indices, np.int64)
        blocks = -(-out.shape[1] // _THREADS_FOR_COLUMNS)
        arguments = self._x, self._y, self._weights, chosen, out
        self._launch(self._columns, blocks, _THREADS_FOR_COLUMNS, *arguments)
        out *= self._variance
