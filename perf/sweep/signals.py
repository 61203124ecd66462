"""Structured operators and plain functions: a stationary covariance, a blur, a running sum."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import scipy.fft
import scipy.linalg
import scipy.ndimage
import scipy.sparse.linalg as sla

import mfree
from mfree import compat
from perf.sweep.contest import Contest, agrees, solves, tolerance


class Signal(NamedTuple):
    column: np.ndarray  # of a positive definite Toeplitz matrix
    b: np.ndarray
    tol: float

    def toeplitz(self):
        """Its product by FFT, as a careful user of SciPy writes it."""
        n, is_real = len(self.b), self.b.dtype.kind == "f"
        there, back = (
            (scipy.fft.rfft, scipy.fft.irfft) if is_real else (scipy.fft.fft, scipy.fft.ifft)
        )
        spectrum = there(
            np.concatenate([self.column, self.column[:1] * 0, self.column[:0:-1].conj()])
        )
        return sla.LinearOperator(
            (n, n), lambda v: back(spectrum * there(v.ravel(), 2 * n))[:n], dtype=self.b.dtype
        )


@lru_cache(maxsize=1)
def build(n, dtype):
    lags = np.arange(n)
    column = (1 + (lags / 5) ** 2) ** -0.8 + 0.05 * (lags == 0)
    if np.dtype(dtype).kind == "c":
        column = column * np.exp(0.4j * lags)
    b = np.random.default_rng(n).standard_normal(n)
    return Signal(column.astype(dtype), b.astype(dtype), tolerance(dtype))


def _solve(signal):
    column, b, tol = signal
    peers = {"cg": lambda: sla.cg(signal.toeplitz(), b, rtol=tol)[0]}
    if len(b) <= 20_000:
        peers["Levinson"] = lambda: scipy.linalg.solve_toeplitz(column, b).astype(b.dtype)
    return Contest(
        lambda: mfree.solve(mfree.Toeplitz(column), b, rtol=tol).x,
        peers,
        solves(signal.toeplitz().matvec, b, tol),
    )


def _deblur(signal):
    dims, tol = (side := round(len(signal.b) ** 0.5), side), signal.tol
    image = np.resize(signal.b, dims)
    psf = np.outer(*[np.hanning(9)[1:-1] * np.linspace(1, 2, 7)] * 2).astype(image.dtype) / 36

    def by(function):
        return lambda v: function(v.reshape(dims), psf, mode="wrap").ravel()

    A = sla.LinearOperator(
        (image.size,) * 2, by(scipy.ndimage.convolve), by(scipy.ndimage.correlate), dtype=psf.dtype
    )

    def by_fft():
        centred = np.roll(np.pad(psf, (0, side - 7)), (-3, -3), (0, 1))
        symbol = scipy.fft.fft2(centred)
        gains = symbol.conj() / (np.abs(symbol) ** 2 + 0.01)
        return scipy.fft.ifft2(gains * scipy.fft.fft2(image)).ravel()

    return Contest(
        lambda: (
            mfree.lstsq(
                mfree.Convolution(psf, dims, mode="wrap"), image.ravel(), shift=0.01, rtol=tol
            ).x
        ),
        {"lsqr": lambda: sla.lsqr(A, image.ravel(), 0.1, tol / 5, tol / 5)[0], "FFT": by_fft},
        agrees(1e3 * tol),
    )


def _svd(signal):
    weights, tol = 1 + signal.b / 10, signal.tol
    A = sla.LinearOperator(
        (len(weights),) * 2,
        lambda v: np.cumsum(weights * v.ravel()),
        lambda u: weights.conj() * np.cumsum(u.ravel()[::-1])[::-1],
        dtype=weights.dtype,
    )

    def by_scipy(solver):
        return lambda: np.sort(sla.svds(A, 8, tol=tol**0.5, solver=solver, random_state=0)[1])

    return Contest(
        lambda: mfree.svd(A, 8, rtol=tol).s[::-1],
        {"ARPACK": by_scipy("arpack"), "PROPACK": by_scipy("propack")},
        agrees(tol),
        lambda: compat.svds(A, 8, tol=tol)[1],
    )


def _trace(signal):
    """To 1%. The peer adds sign probes until its own 95% interval is that narrow, or is exact."""
    A, n = signal.toeplitz(), len(signal.b)

    def by_hutchinson():
        rng, samples = np.random.default_rng(0), []
        while len(samples) < 8 or 200 * np.std(samples) > np.mean(samples) * len(samples) ** 0.5:
            if len(samples) == 8 and 200 * np.std(samples) > np.mean(samples) * n**0.5:
                return np.trace(A @ np.eye(n, dtype=A.dtype)).real
            probe = rng.choice(np.array([-1, 1], A.dtype), n)
            samples.append(np.vdot(probe, A @ probe).real)
        return np.mean(samples)

    return Contest(
        lambda: mfree.trace(A, rtol=0.01).value, {"Hutchinson": by_hutchinson}, agrees(0.03)
    )


CONTESTS = {
    "solve, Toeplitz": _solve,
    "lstsq, Convolution": _deblur,
    "svd, function": _svd,
    "trace, function": _trace,
}
_DTYPES = "float32", "float64", "complex128"
SETTINGS = [(name, n, dtype) for n in (200, 20_000) for dtype in _DTYPES for name in CONTESTS]
SETTINGS += [(name, 10**6, "float64") for name in CONTESTS]
