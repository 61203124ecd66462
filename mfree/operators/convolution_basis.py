"""The transforms that diagonalise a convolution.

Wrapped edges take the Fourier transform. Reflected edges take the cosine transform, if the filter
is even along every axis: they make an even signal of twice the period.
"""

from functools import partial
from typing import Any

import numpy as np
import scipy.fft

from mfree.backends.cpu.fourier import fourier_cost
from mfree.backends.cpu.threads import workers_for
from mfree.backends.space import Space
from mfree.operators.base import Operator, real_dtype
from mfree.operators.eigenbasis import Eigenbasis
from mfree.operators.spectrum import Spectrum


class ConvolutionBasis(Eigenbasis):
    def __init__(self, psf: np.ndarray, space: Space, is_reflected: bool, is_squared: bool) -> None:
        self._psf, self._is_squared = psf, is_squared
        self.space, self.dims, self.is_reflected = space, space.dims or (space.size,), is_reflected
        self.name = "cosine" if is_reflected else "circulant"
        self.setup_cost = self.cost = fourier_cost(space.size)

    def _own_spectrum(self) -> Spectrum:
        symbol = self._psf.astype(np.complex128)
        for n in self.dims:  # each axis in turn is transformed and moved to the end
            period = 2 * n if self.is_reflected else n
            folded = np.zeros((period, *symbol.shape[1:]), symbol.dtype)
            np.add.at(folded, (np.arange(len(symbol)) - len(symbol) // 2) % period, symbol)
            symbol = np.moveaxis(scipy.fft.fft(folded, axis=0, overwrite_x=True)[:n], 0, -1)
        return Spectrum.of_symbol(symbol, self._is_squared)

    def with_values(self, values: np.ndarray, dtype: np.dtype) -> Operator:
        gains = values.astype(dtype if values.dtype.kind == "c" else real_dtype(dtype))
        return _Filtered(self, gains.reshape(*self.dims, 1), dtype)

    def diagonal(self, values: np.ndarray) -> np.ndarray:
        if not self.is_reflected:
            return np.full(len(values), values.mean())
        # Entry j of vector k has the square (1 + cos(πk(2j + 1)/n)) / n, or half that if k = 0.
        sums = values.reshape(self.dims).astype(np.complex128)
        for n in self.dims:
            sums[0] /= 2
            waves = scipy.fft.fft(sums, 2 * n, axis=0)
            sums = np.moveaxis((waves[0] + (waves[1::2] + waves[:0:-2]) / 2) / n, 0, -1)
        return sums.ravel() if values.dtype.kind == "c" else sums.real.ravel()


class _Filtered(Operator):
    def __init__(self, basis: ConvolutionBasis, gains: np.ndarray, dtype: np.dtype) -> None:
        super().__init__(basis.space, basis.space, dtype)
        self._basis, self._gains = basis, gains

    def _apply(self, x: np.ndarray, out: np.ndarray) -> None:
        dims, fft = self._basis.dims, scipy.fft
        there, back = fft.rfftn, partial(fft.irfftn, s=dims)
        if self._basis.is_reflected or x.dtype.kind == "c":
            there, back = (
                (fft.dctn, fft.idctn) if self._basis.is_reflected else (fft.fftn, fft.ifftn)
            )
        options: Any = {
            "axes": range(len(dims)),
            "workers": workers_for(self.cost(x.shape[1]) / 20),
        }
        spectra = there(x.reshape(*dims, -1), **options)
        spectra *= self._gains[..., : spectra.shape[-2], :]
        out[...] = back(spectra, overwrite_x=True, **options).reshape(out.shape)

    def cost(self, columns: float) -> float:
        return self._basis.cost * columns
