import numpy as np
import pandas as pd
import pytest
import scipy.stats
from helpers import RADIAL, cauchy, hidden, kernel_matrix

import mfree
from mfree import gallery, gaussian_likelihood


def problem(n, dimension=3, columns=()):
    X, rng = gallery.points(n, dimension), np.random.default_rng(1)
    return X, (np.sin(4 * X.sum(axis=1)) + 0.2 * rng.standard_normal((*columns, n))).T


def truth(X, y, kind, variance, lengthscale, noise):
    """The value by SciPy, and the gradient by LAPACK and differences of the kernel's entries."""
    K, y = kernel_matrix(X, None, kind, lengthscale, variance), y.reshape(len(X), -1)
    A = K + np.eye(len(X)) * noise
    covariance = scipy.stats.Covariance.from_cholesky(np.linalg.cholesky(A))
    value = scipy.stats.multivariate_normal(cov=covariance).logpdf(y.T).sum()
    inverse = np.linalg.inv(A)
    weights = (inverse @ y @ (inverse @ y).T - y.shape[1] * inverse) / 2
    slopes = []
    for step in 1e-6 * np.eye(np.size(lengthscale)):
        up, down = (kernel_matrix(X, None, kind, lengthscale + s, variance) for s in (step, -step))
        slopes.append((weights * (up - down)).sum() / 2e-6)
    by_noise = weights.diagonal() if np.ndim(noise) else weights.trace()
    slopes = np.reshape(slopes, np.shape(lengthscale))
    return value, ((weights * K).sum() / variance, slopes, by_noise), inverse @ y


@pytest.mark.parametrize("lengthscale", [0.4, [0.3, 0.5, 0.9, 1.0, 2.0]])
@pytest.mark.parametrize("kind", [*RADIAL, cauchy])
def test_exact_route(kind, lengthscale):
    X, y = problem(301, 5, (2,))
    X[7] = X[270]
    K = mfree.Kernel(X, kind=kind, lengthscale=lengthscale, variance=1.7)
    result = gaussian_likelihood(K, y, noise=0.05)
    value, gradient, x = truth(X, y, kind, 1.7, lengthscale, 0.05)
    assert "exact" in result.method
    assert abs(result.value - value) <= result.error < 1e-8
    for actual, expected in zip(result.gradient, gradient, strict=True):
        assert np.shape(actual) == np.shape(expected)
        assert np.allclose(actual, expected, rtol=1e-6, atol=1e-6)
    assert np.allclose(result.x, x)


@pytest.mark.parametrize(
    ("kind", "lengthscale", "noise", "dtype"),
    [
        ("gaussian", 0.3, 0.04, np.float64),
        ("matern32", [0.3, 0.5, 0.9], 0.04, np.float32),
        ("matern52", 0.3, np.linspace(0.02, 0.1, 700), np.float64),
    ],
)
def test_intervals_hold_the_truth(kind, lengthscale, noise, dtype):
    X, y = (array.astype(dtype) for array in problem(700))
    value, gradient, x = truth(X, y.astype(float), kind, 2.0, lengthscale, noise)
    K = mfree.Kernel(X, kind=kind, lengthscale=lengthscale, variance=2.0)
    # Too little memory to form the matrix.
    results = [gaussian_likelihood(K, y, noise=noise, memory=1e7, rng=seed) for seed in range(20)]
    assert all("probes" in r.method and r.x.dtype == dtype for r in results)
    assert np.mean([abs(r.value - value) <= r.error for r in results]) >= 0.85
    for index, expected in enumerate(gradient):
        misses = np.array([np.abs(r.gradient[index] - expected) for r in results])
        widths = np.array([r.gradient_error[index] for r in results])
        assert np.mean(misses <= widths) >= 0.85
        assert np.median(widths) < 3 * np.quantile(misses, 0.95)
    assert np.linalg.norm(results[0].x - x[:, 0]) < 0.01 * np.linalg.norm(x)


def test_tolerance_adds_probes():
    X, y = problem(700)
    K = mfree.Kernel(X, lengthscale=0.3)
    options = {"noise": 0.04, "preconditioner": mfree.nystrom(K, 60)}
    rough, fine = gaussian_likelihood(K, y, **options), gaussian_likelihood(K, y, atol=2, **options)
    assert abs(fine.value - truth(X, y, "gaussian", 1, 0.3, 0.04)[0]) <= 1.5 * fine.error <= 3
    assert fine.gradient_error.lengthscale < rough.gradient_error.lengthscale
    with pytest.raises(mfree.ConvergenceError, match="Raise budget"):
        gaussian_likelihood(K, y, atol=0.01, budget=500, **options)


@pytest.mark.parametrize("memory", [None, 1e7])
def test_newton_steps_find_the_maximum(memory):
    (X, y), parameters = problem(700), np.array([1.0, 0.5, 0.1])
    for _ in range(8):
        K = mfree.Kernel(X, variance=parameters[0], lengthscale=parameters[1])
        result = gaussian_likelihood(K, y, noise=parameters[2], memory=memory)
        step = np.linalg.solve(result.information, result.gradient) / parameters
        parameters *= np.exp(step / max(1, np.abs(step).max()))
    gradient = np.array(truth(X, y, "gaussian", *parameters)[1])
    assert gradient @ np.linalg.solve(result.information, gradient) < 1  # within a nat of the top


def test_tiny_noise():
    X = gallery.points(200, 1)
    y = np.sin(5 * X[:, 0])
    result = gaussian_likelihood(mfree.Kernel(X, lengthscale=0.2), y, noise=1e-10)
    assert abs(result.value - truth(X, y, "gaussian", 1, 0.2, 1e-10)[0]) <= result.error < 0.01
    with pytest.raises(ValueError, match="singular"):
        gaussian_likelihood(mfree.Kernel(X, lengthscale=0.2), y, noise=0)


@pytest.mark.parametrize("preconditioner", ["auto", None])
def test_any_operator_and_zero_columns(preconditioner):
    X, y = problem(200)
    K = hidden(kernel_matrix(X, None, "matern12"))
    for columns in (np.column_stack([0 * y, y]), 0 * y):
        value, gradient, _ = truth(X, columns, "matern12", 1, 1.0, 0.1)
        result = gaussian_likelihood(K, columns, noise=0.1, preconditioner=preconditioner)
        assert abs(result.value - value) <= 1.5 * result.error
        assert abs(result.gradient.noise - gradient[2]) <= 1.5 * result.gradient_error.noise
        assert result.gradient.lengthscale is None


def test_lists_integers_and_frames():
    X, y = [[0, 1], [2, 1], [3, 5]], [1, 0, 2]
    result = gaussian_likelihood(mfree.Kernel(pd.DataFrame(X)), pd.Series(y), noise=[1, 2, 1])
    expected = truth(X, np.array(y), "gaussian", 1, 1.0, np.array([1, 2, 1]))
    assert result.value == pytest.approx(expected[0])
    assert result.gradient.noise == pytest.approx(expected[1][2])


@pytest.mark.parametrize(
    ("y", "noise", "message"),
    [
        ([1, np.nan, 0], 1, "y contains NaN"),
        ([1, 2], 1, "y has shape"),
        ([1j, 2, 3], 1, "real"),
        ([1, 2, 3], -1, "noise must be at least 0"),
        ([1, 2, 3], [1, -1, 1], "none negative"),
        ([1, 2, 3], [1, 1], "noise has shape"),
    ],
)
def test_bad_input(y, noise, message):
    with pytest.raises((ValueError, TypeError), match=message):
        gaussian_likelihood(mfree.Kernel([0, 1, 2]), y, noise=noise)
