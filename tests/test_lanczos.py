"""Lanczos that seldom reorthogonalises must be as accurate as Lanczos that always does."""

import numpy as np
import pytest
from helpers import DTYPES, draw

import mfree
from mfree import gallery
from mfree.krylov.basis import Basis
from mfree.krylov.semiorthogonal import SemiorthogonalLanczos

N = 400
SPECTRA = {
    "even": np.linspace(-1, 1, N),
    "outliers at both ends": np.append([30, 9, 3, -100], np.linspace(-1, 1, N - 4)),
    "graded": np.geomspace(1, 1e-12, N),
    "far from zero": 1000 + np.linspace(0, 1, N) ** 3,
    "few distinct": 1.0 + np.arange(N) % 7,
}


def descending(values):
    return np.argsort(-values)


def run(values, dtype, rng):
    matrix = gallery.with_eigenvalues(values, dtype=dtype)
    lanczos = SemiorthogonalLanczos(mfree.asoperator(matrix), draw(rng, (N, 1), dtype), 40, rng)
    for _ in range(5):
        while lanczos.size < 40:
            lanczos.step()
        ritz = lanczos.ritz(descending)
        yield matrix.astype(complex), ritz, lanczos.right.combination(ritz.right).astype(complex)
        lanczos.restart(ritz, 12)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", SPECTRA)
def test_ritz_vectors_are_orthonormal_and_have_their_residuals(name, dtype, rng):
    rounding, norm = 64 * np.finfo(dtype).eps, np.abs(SPECTRA[name]).max()
    for matrix, ritz, V in run(SPECTRA[name], dtype, rng):
        assert np.abs(V.conj().T @ V - np.eye(40)).max() < rounding
        residuals = np.linalg.norm(matrix @ V - V * ritz.values, axis=0)
        assert np.abs(residuals - ritz.residuals).max() < rounding * norm


def test_most_steps_leave_the_basis_alone(monkeypatch, rng):
    extend, calls = Basis.extend, []
    monkeypatch.setattr(Basis, "extend", lambda *given: calls.append(1) or extend(*given))
    list(run(SPECTRA["even"], np.float64, rng))
    assert len(calls) < 30  # of 152
