"""Maximising a likelihood by Newton steps on its information matrix, within bounds.

Unlike a line search, this needs few evaluations and takes a sampling error in its stride.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.optimize

_MOST_STEPS = 60
_FIRST_RADIUS, _LARGEST_RADIUS = 1.5, 3.0
# A gain in log-likelihood that is not worth another step.
_NEGLIGIBLE = 1e-4


class Score(NamedTuple):
    """A log-likelihood and its derivatives, with the half-widths of their 95% intervals."""

    value: float
    error: float
    gradient: np.ndarray
    gradient_error: np.ndarray
    information: np.ndarray


def _step(score: Score, curvature: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """The maximiser of the quadratic model inside a box."""
    root = scipy.linalg.cholesky(curvature)
    wanted = scipy.linalg.solve_triangular(root, score.gradient, trans="T")
    return scipy.optimize.lsq_linear(root, wanted, (low - 1e-14, high + 1e-14), method="bvls").x


def maximise(
    evaluate: Callable[[np.ndarray], Score | None], start: np.ndarray, bounds: np.ndarray
) -> tuple[np.ndarray, Score | None, bool]:
    """The best point, its score, and whether the steps settled. `evaluate` may decline a point."""
    low, high = bounds.T
    point, radius = np.clip(start, low, high), _FIRST_RADIUS
    if (score := evaluate(point)) is None:
        return point, None, False
    correction = np.zeros_like(score.information)
    for _ in range(_MOST_STEPS):
        values, vectors = np.linalg.eigh(score.information + correction)
        curvature = vectors * np.maximum(np.abs(values), 1e-9 * values[-1] + 1e-9) @ vectors.T
        box = np.maximum(low - point, -radius), np.minimum(high - point, radius)
        step = _step(score, curvature, *box)
        promised = score.gradient @ step - step @ curvature @ step / 2
        # A gain that the gradient's sampling error alone would promise is none.
        doubt = math.hypot(*(score.gradient_error * step)) / 4
        if promised <= max(_NEGLIGIBLE, doubt):
            return point, score, True
        gain, length = -math.inf, float(np.abs(step).max())
        if (trial := evaluate(np.clip(point + step, low, high))) is not None:
            gain, noise = trial.value - score.value, trial.error + score.error
            # The slopes at both ends give a small gain more accurately than the values do.
            by_slopes = float((score.gradient + trial.gradient) @ step / 2)
            gain = min(max(by_slopes, gain - noise), gain + noise)
            # The information is not the Hessian: learn the difference along a short step.
            if length < 1:
                model = (score.information + trial.information) / 2 + correction
                miss = score.gradient - trial.gradient - model @ step
                pull = curvature @ step / (step @ curvature @ step)
                mixed = np.outer(miss, pull)
                correction = correction + mixed + mixed.T - (miss @ step) * np.outer(pull, pull)
        if gain > 0 and trial is not None:
            point, score = np.clip(point + step, low, high), trial
        if gain < promised / 4:
            radius = length / 3
        elif gain > promised * 3 / 4:
            radius = min(max(radius, 2 * length), _LARGEST_RADIUS)
    return point, score, False
