"""Seeded problems with known spectra, and the comparison of a result with LAPACK's."""

import numpy as np
import scipy.linalg
import scipy.sparse
from helpers import DTYPES, FORMS, assert_orthonormal

import mfree
from mfree import gallery


def spectrum(name, n, rng):
    if name == "flat":
        return np.sort(rng.uniform(0.5, 1, n))[::-1]
    if name == "graded":
        return np.geomspace(1, 10.0 ** -rng.choice([2, 4, 9, 14]), n)
    if name == "rank-deficient":
        rank = rng.choice([3, n // 2, n - 2])
        return np.append(np.linspace(1, 0.1, rank), np.zeros(n - rank))
    values = np.linspace(1, 0.05, n)
    for start in (0, 4, n // 2, n - 7, n - 3):
        spread = 0 if name == "repeated" else 10.0 ** -rng.uniform(4, 10)
        count = rng.integers(2, 4)
        values[start : start + count] = values[start] - spread * np.arange(count)
    return values


SPECTRA = ["flat", "graded", "clustered", "repeated", "rank-deficient"]


def random_problem(seed, function):
    """The matrix, the operator, k and the options."""
    rng = np.random.default_rng(seed)
    n, dtype = int(rng.integers(60, 180)), np.dtype(DTYPES[seed // 5 % 4])
    values = spectrum(SPECTRA[seed % 5], n, rng)
    if function is mfree.svd:
        shape = [(n, n), (n + 30, n), (n, n + 30)][rng.integers(3)]
        matrix = gallery.with_singular_values(values, shape, dtype=dtype, rng=rng)
        choices = ["largest", "largest", "smallest", "near"]
    else:
        values = values * (rng.choice([-1, 1], n) if rng.random() < 0.4 else 1)
        matrix = gallery.with_eigenvalues(values, dtype=dtype, rng=rng)
        choices = ["largest", "magnitude", "smallest", "near"]
    which = rng.choice(choices)
    near = float(rng.choice([values[n // 3], values[n // 2], 0.6]))
    options = {"near": near} if which == "near" else {"which": str(which)}
    options |= {"rtol": rng.choice([None, None, 1e-2, 1e-4, 0]), "rng": seed}
    wrap = FORMS[rng.integers(3)]
    return matrix, wrap(matrix), int(rng.choice([1, 2, 5, 12])), options


def _ranks(true, found, bounds, which="largest", near=None):
    """The places in the ascending true values that the ascending found ones stand for."""
    n, k = len(true), len(found)
    if near is None and which != "magnitude":
        return np.arange(k) + (n - k) * (which == "largest")
    if near is None:
        negative = np.count_nonzero(found < 0)
        places = np.append(np.arange(negative), np.arange(n - k + negative, n))
        merits = np.abs
    else:
        windows = np.lib.stride_tricks.sliding_window_view(true, k)
        places = np.arange(k) + (np.abs(windows - found) / (bounds + 1e-300)).max(axis=1).argmin()

        def merits(values):
            return -np.abs(values - near)

    # Whatever was left out is no more wanted than what was found, but for a tie.
    left_out = merits(np.delete(true, places)).max(initial=-np.inf)
    assert left_out <= merits(found).min() + 2 * bounds.max()
    return places


def _sines(found, true):
    across = found - true * np.sum(true.conj() * found, axis=0)
    return np.minimum(np.linalg.norm(across, axis=0), 1)


def _lapack_angles(values, places, residuals):
    """LAPACK's own vectors are off by its residual over the gap."""
    gaps = np.sort(np.abs(values - values[places, None]), axis=1)[:, 1]
    return 1e-15 + residuals / np.maximum(gaps, residuals + 1e-300)


def check_svd(result, matrix, **target):
    """Check values, vectors, residuals and bounds. Returns the true errors of the values."""
    U, s, Vh = result
    V, eps = Vh.conj().T, np.finfo(s.dtype).eps
    matrix = matrix.astype(np.promote_types(matrix.dtype, np.float64))
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    unit = values[0] or 1
    matrix, values, right = matrix / unit, values / unit, right.conj().T
    s, bounds = s.astype(float) / unit, result.value_bounds / unit
    target = {**target, "near": None if target.get("near") is None else target["near"] / unit}
    assert (np.diff(s) <= 0).all()
    assert_orthonormal(U)
    assert_orthonormal(V)
    places = (len(values) - 1 - _ranks(values[::-1], s[::-1], bounds[::-1], **target))[::-1]
    errors = np.abs(s - values[places])
    assert (errors <= bounds).all()

    def misfits(U, s, V):
        return np.linalg.norm(np.vstack([matrix @ V - U * s, matrix.conj().T @ U - V * s]), axis=0)

    left, right = left[:, places], right[:, places]
    slack = _lapack_angles(np.append(values, 0), places, misfits(left, values[places], right))
    assert (np.maximum(_sines(U, left), _sines(V, right)) <= result.angle_bounds + slack).all()
    assert np.allclose(result.residuals / unit, misfits(U, s, V) / 2**0.5, rtol=0, atol=10 * eps)
    return errors * unit


def check_eigh(result, matrix, B=None, **target):
    """Check values, vectors, residuals and bounds. Returns the true errors of the values."""
    w, V = result
    matrix, eps = matrix.astype(np.promote_types(matrix.dtype, np.float64)), np.finfo(w.dtype).eps
    if B is not None:  # as the standard problem of L⁻¹ A L⁻ᴴ
        root = np.linalg.cholesky(B.astype(np.promote_types(B.dtype, np.float64)))
        matrix = np.linalg.solve(root, np.linalg.solve(root, matrix).conj().T)
        V = (root.conj().T @ V).astype(V.dtype)
    values, vectors = scipy.linalg.eigh(matrix, driver="evd")
    unit = np.abs(values).max() or 1
    matrix, values, w = matrix / unit, values / unit, w.astype(float) / unit
    target = {**target, "near": None if target.get("near") is None else target["near"] / unit}
    assert (np.diff(w) >= 0).all()
    assert_orthonormal(V)
    places = _ranks(values, w, result.value_bounds / unit, **target)
    errors, vectors = np.abs(w - values[places]), vectors[:, places]
    assert (errors <= result.value_bounds / unit).all()
    own = np.linalg.norm(matrix @ vectors - vectors * values[places], axis=0)
    slack = _lapack_angles(np.append(values, np.inf), places, own)
    assert (_sines(V, vectors) <= result.angle_bounds + slack).all()
    misfits = np.linalg.norm(matrix @ V - V * w, axis=0)
    assert np.allclose(result.residuals / unit, misfits, rtol=0, atol=20 * eps)
    return errors * unit


def run_problem(seed, function):
    """Check one problem. Returns bound over error, for each error above rounding level."""
    matrix, A, k, options = random_problem(seed, function)
    result = function(A, k, **options)
    target = {name: options[name] for name in ("which", "near") if name in options}
    errors = (check_svd if function is mfree.svd else check_eigh)(result, matrix, **target)
    values = result.s if function is mfree.svd else result.w
    assert (values.dtype, len(values)) == (np.finfo(matrix.dtype).dtype, k)
    eps, norm = np.finfo(values.dtype).eps, np.linalg.norm(matrix, 2)
    floor = (1e-12 if eps < 1e-10 else 1e-5) * norm
    rtol = np.sqrt(eps) if options["rtol"] is None else options["rtol"]
    goals = np.maximum(rtol * np.abs(values), floor)
    assert (result.residuals <= goals).all()
    assert (result.value_bounds <= 8 * goals.max()).all()
    is_visible = errors > 16 * eps * norm
    return result.value_bounds[is_visible] / errors[is_visible]
