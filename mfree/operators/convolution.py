"""Convolution of N-dimensional images, with its exact adjoint."""

import math
from typing import Any

import numpy as np
import scipy.fft

from mfree.backends.cpu import stencil
from mfree.backends.cpu.fourier import FourierFilter, fourier_cost
from mfree.backends.cpu.space import CpuSpace
from mfree.backends.cpu.threads import workers_for
from mfree.core.checks import check_array, check_choice, check_dims
from mfree.operators.base import Operator
from mfree.operators.convolution_basis import ConvolutionBasis

_NUMPY_MODES: dict[str, Any] = {"reflect": "symmetric", "wrap": "wrap", "constant": None}


class Convolution(Operator):
    """`scipy.ndimage.convolve(image, psf, mode=mode)` on images of shape `dims`.

    Args:
        psf: The filter, with as many dimensions as `dims`.
        dims: The shape of an image. Products and solves take images as well as flat vectors.
        mode: What lies beyond the edge: `"reflect"`, `"constant"` (zeros) or `"wrap"`.
    """

    def __init__(self, psf: Any, dims: Any, *, mode: str = "reflect") -> None:
        self.dims = dims = check_dims(dims, "dims")
        self.psf = psf = check_array(psf, "psf", ndim=[len(dims)]).copy()
        self.mode = check_choice(mode, "mode", _NUMPY_MODES)
        space = CpuSpace(math.prod(dims), dims)
        super().__init__(space, space, psf.dtype)

        # The operator extends the image by margins, then keeps the part of a convolution that the
        # extension covers. Its adjoint is a full correlation whose margins are folded back in.
        margins = [((size - 1) // 2, size // 2) for size in psf.shape]
        self._extended = tuple(n + size - 1 for n, size in zip(dims, psf.shape, strict=True))
        self._interior = tuple(slice(m[0], m[0] + n) for n, m in zip(dims, margins, strict=True))
        self._copies = [] if mode == "constant" else _margin_copies(dims, margins, mode)

        grid = [scipy.fft.next_fast_len(n, real=self._is_real) for n in self._extended]
        direct_cost = space.size * (
            40 + 3 * int(np.count_nonzero(psf)) * (1 if self._is_real else 4)
        )
        self._cost: float = min(direct_cost, fourier_cost(math.prod(grid)))
        self._filter = None
        self._stencils: dict[bool, tuple[np.ndarray, ...]] = {}
        if self._cost < direct_cost:
            embedded = np.pad(psf, [(0, g - size) for g, size in zip(grid, psf.shape, strict=True)])
            shifts = [1 - size for size in psf.shape]
            self._filter = FourierFilter(np.roll(embedded, shifts, range(psf.ndim)))

        axes = range(psf.ndim) if mode == "reflect" else ()
        self.hermitian = (
            all(size % 2 for size in psf.shape)
            and np.array_equal(psf, np.flip(psf).conj())
            and all(np.array_equal(psf, np.flip(psf, axis)) for axis in axes)
        )

    def _apply(self, x: np.ndarray, out: np.ndarray) -> None:
        extended = np.zeros((*self._extended, x.shape[1]), x.dtype)
        extended[self._interior] = x.reshape(*self.dims, -1)
        for margin, source in self._copies:
            extended[margin] = extended[source]
        images = out.reshape(*self.dims, -1)
        if self._filter:
            _convolve_by_fft(self._filter, extended, images, adjoint=False)
        else:
            self._correlate(extended, images, adjoint=False)

    def _apply_adjoint(self, x: np.ndarray, out: np.ndarray) -> None:
        images = x.reshape(*self.dims, -1)
        extended = np.empty((*self._extended, x.shape[1]), x.dtype)
        if self._filter:
            _convolve_by_fft(self._filter, images, extended, adjoint=True)
        else:
            reach = [(size - 1, size - 1) for size in self.psf.shape]
            self._correlate(np.pad(images, [*reach, (0, 0)]), extended, adjoint=True)
        for margin, source in reversed(self._copies):
            extended[source] += extended[margin]
        out.reshape(images.shape)[...] = extended[self._interior]

    def _correlate(self, padded: np.ndarray, out: np.ndarray, *, adjoint: bool) -> None:
        """out[i] = Σₜ weights[t] · padded[i + t], with a block's columns along the last axis."""
        if adjoint not in self._stencils:
            weights = self.psf.conj() if adjoint else np.flip(self.psf)
            self._stencils[adjoint] = _stencil(weights, padded.shape[:-1], out.shape[:-1])
        starts, offsets, taps = self._stencils[adjoint]
        if (columns := out.shape[-1]) > 1:
            starts, offsets = starts * columns, offsets * columns
        taps, lines = taps.astype(out.dtype, copy=False), out.reshape(len(starts), -1)
        workers = workers_for(out.size * (20 + 3 * len(taps)))
        stencil.correlate(workers, padded.ravel(), starts, offsets, taps, lines)

    def eigenbasis(self, *, is_squared: bool) -> ConvolutionBasis | None:
        is_normal = self.mode == "wrap" or (self.mode == "reflect" and self.hermitian)
        if not is_normal or not (is_squared or self.hermitian):
            return None
        return ConvolutionBasis(self.psf, self.domain, self.mode == "reflect", is_squared)

    def cost(self, columns: float) -> float:
        return self._cost * columns


def _as_slice(indices: np.ndarray) -> slice:
    """Consecutive indices, rising or falling."""
    first, last = int(indices[0]), int(indices[-1])
    return slice(first, last + 1) if first <= last else slice(first, last - 1 if last else None, -1)


def _margin_copies(dims: tuple[int, ...], margins: list[Any], mode: str) -> list[tuple[Any, Any]]:
    """Index pairs (margin, source) that fill an image's margins, one axis after another."""
    copies = []
    for axis, (n, (before, after)) in enumerate(zip(dims, margins, strict=True)):
        sources = before + np.pad(np.arange(n), (before, after), _NUMPY_MODES[mode])
        # At most n places at a time, going outwards, have consecutive sources.
        places = np.arange(len(sources))
        for side in (places[:before][::-1], places[before + n :]):
            for start in range(0, len(side), n):
                part, leading = side[start : start + n], (slice(None),) * axis
                copies.append(((*leading, _as_slice(part)), (*leading, _as_slice(sources[part]))))
    return copies


def _convolve_by_fft(
    circular: FourierFilter, images: np.ndarray, out: np.ndarray, *, adjoint: bool
) -> None:
    filtered = np.moveaxis(circular.convolve(np.moveaxis(images, -1, 0), adjoint=adjoint), 0, -1)
    out[...] = filtered[tuple(map(slice, out.shape))]


def _stencil(weights: np.ndarray, padded: Any, out: Any) -> tuple[np.ndarray, ...]:
    """Where each line starts in the flat padded image, and each tap's offset and weight."""
    steps = np.cumprod([1, *padded[:0:-1]])[::-1]
    starts, places = np.zeros(1, np.intp), np.nonzero(weights)
    for n, step in zip(out[:-1], steps, strict=False):
        starts = (starts[:, None] + step * np.arange(n)).ravel()
    return starts, steps @ np.array(places), weights[places]
