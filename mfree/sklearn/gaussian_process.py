"""Gaussian-process regression."""

import math
import warnings
from functools import partial
from typing import Any

import numpy as np
import sklearn.gaussian_process
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import validate_data

import mfree
from mfree.core.errors import NotDefiniteError
from mfree.regression.posterior import Posterior
from mfree.regression.scoring import Score, maximise
from mfree.sklearn.kernels import Translation, translate

# With less noise than this beside the variance, only a dense factorisation solves the system.
_LEAST_NOISE = 1e-8
# A fit to so many points costs little, and starts the fit to all of them near its end.
_PILOT = 1200
_JOINT_DRAWS_UP_TO = 1000


class GaussianProcessRegressor(sklearn.gaussian_process.GaussianProcessRegressor):
    """scikit-learn's `GaussianProcessRegressor`, in linear memory.

    That is for one RBF or Matérn kernel (ν = ½, 3/2, 5/2 or ∞), times constants, with noise from
    `alpha` or a `WhiteKernel`. Any other kernel, or none, or no noise, gets the dense original.
    """

    _posterior: Posterior | None = None

    def _is_matrix_free(self) -> bool:
        if self.kernel is None or (translation := translate(self.kernel)) is None:
            return False
        noise = translation.noise + np.min(self.alpha)
        return bool(noise >= _LEAST_NOISE * translation.options["variance"])

    def _translation(self, theta: np.ndarray | None = None) -> Translation:
        kernel = self.kernel_ if theta is None else self.kernel_.clone_with_theta(theta)
        translation = translate(kernel)
        assert translation is not None
        return translation

    def _noise(self, translation: Translation) -> np.ndarray:
        return np.broadcast_to(self.alpha, len(self.X_train_)) + translation.noise

    def _score(self, theta: np.ndarray, rows: Any = slice(None)) -> Score | None:
        translation = self._translation(theta)
        K = mfree.Kernel(self.X_train_[rows], **translation.options)
        noise = self._noise(translation)
        noise = noise[rows] if np.ptp(noise) else noise[0]
        try:
            found = mfree.gaussian_likelihood(K, self.y_train_[rows], noise=noise, progress=False)
        except NotDefiniteError:
            return None
        slopes = translation.slopes
        gradient, error = (
            np.hstack([*parts[:2], np.sum(parts.noise)])
            for parts in (found.gradient, found.gradient_error)
        )
        information = slopes.T @ found.information @ slopes
        return Score(found.value, found.error, gradient @ slopes, error @ slopes, information)

    def _climb(self, theta: np.ndarray) -> tuple[np.ndarray, float]:
        bounds, n = self.kernel_.bounds, len(self.X_train_)
        if callable(self.optimizer):
            theta, loss = self.optimizer(self._loss, theta, bounds=bounds)
            return theta, -loss
        if n >= 2 * _PILOT:
            rows = np.random.default_rng(0).choice(n, _PILOT, replace=False)
            piloted = maximise(partial(self._score, rows=rows), theta, bounds)[0]
            # A sample that is too sparse to show a parameter sends it where no gradient is left.
            theta = np.where(np.abs(piloted - theta) < math.log(300), piloted, theta)
        theta, score, is_settled = maximise(self._score, theta, bounds)
        if not is_settled:
            warnings.warn("the hyperparameters had not settled", ConvergenceWarning, stacklevel=3)
        return theta, -math.inf if score is None else score.value

    def _loss(self, theta: np.ndarray, eval_gradient: bool = True) -> Any:
        value, gradient = self.log_marginal_likelihood(theta, eval_gradient=True)
        return (-value, -gradient) if eval_gradient else -value

    def fit(self, X: Any, y: Any) -> "GaussianProcessRegressor":
        self._validate_params()
        self._posterior = None
        if not self._is_matrix_free():
            return super().fit(X, y)
        X, y = validate_data(
            self, X, y, multi_output=True, y_numeric=True, dtype=np.float64, copy=self.copy_X_train
        )
        if self.n_targets not in (None, y.size // len(y)):
            raise ValueError(f"n_targets is {self.n_targets}, but y has {y.size // len(y)} columns")
        if np.size(self.alpha) not in (1, len(y)):
            raise ValueError(f"alpha has {np.size(self.alpha)} entries, but y has {len(y)} rows")
        y = y.astype(np.float64, copy=False)
        spread = y.std(axis=0) * (np.ptp(y, axis=0) > 0)  # a constant's is its mean's rounding
        self._offset = y.mean(axis=0) if self.normalize_y else np.zeros(y.shape[1:])
        self._spread = np.where(self.normalize_y & (spread > 0), spread, 1.0)
        self.X_train_, self.y_train_ = X, (y - self._offset) / self._spread
        self.kernel_, value = clone(self.kernel), None
        if self.optimizer is not None and self.kernel_.n_dims:
            low, high = self.kernel_.bounds.T
            if self.n_restarts_optimizer and not np.isfinite([low, high]).all():
                raise ValueError("n_restarts_optimizer needs finite bounds on every parameter")
            rng = check_random_state(self.random_state)
            starts = [rng.uniform(low, high) for _ in range(self.n_restarts_optimizer)]
            ends = map(self._climb, [self.kernel_.theta, *starts])
            self.kernel_.theta, value = max(ends, key=lambda end: end[1])
            self.kernel_._check_bounds_params()
        translation = self._translation()
        self._posterior = Posterior(X, self.y_train_, self._noise(translation), translation.options)
        if value is None and (value := self._posterior.exact_likelihood(self.y_train_)) is None:
            value = self.log_marginal_likelihood(self.kernel_.theta)
        self.log_marginal_likelihood_value_, self._white = value, translation.noise
        self.alpha_, self.L_ = self._posterior.weights, self._posterior.root
        return self

    def log_marginal_likelihood(
        self, theta: Any = None, eval_gradient: bool = False, clone_kernel: bool = True
    ) -> Any:
        if theta is None or not self._is_matrix_free():
            return super().log_marginal_likelihood(theta, eval_gradient, clone_kernel)
        score = self._score(np.asarray(theta, float))
        value = score.value if score else -math.inf
        gradient = score.gradient if score else np.zeros(len(theta))
        return (value, gradient) if eval_gradient else value

    def _in_units_of_y(self, values: np.ndarray, power: int) -> np.ndarray:
        """With a last axis for the targets, if there are several."""
        scaled = np.multiply.outer(values, np.atleast_1d(self._spread) ** power)
        return scaled[..., 0] if scaled.shape[-1] == 1 else scaled

    def predict(self, X: Any, return_std: bool = False, return_cov: bool = False) -> Any:
        if (posterior := self._posterior) is None or (return_std and return_cov):
            return super().predict(X, return_std, return_cov)
        X, white = validate_data(self, X, reset=False, dtype=np.float64), self._white
        mean = posterior.mean(X) * self._spread + self._offset
        mean = mean[:, 0] if mean.shape[1:] == (1,) else mean
        if return_cov:
            return mean, self._in_units_of_y(posterior.covariance(X) + white * np.eye(len(X)), 2)
        if return_std:
            return mean, self._in_units_of_y(np.maximum(posterior.variances(X, white), 0) ** 0.5, 1)
        return mean

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = 0) -> np.ndarray:
        if self._posterior is None or len(X) <= _JOINT_DRAWS_UP_TO:
            return super().sample_y(X, n_samples, random_state)
        mean, X = self.predict(X), validate_data(self, X, reset=False, dtype=np.float64)
        rng = np.random.default_rng(check_random_state(random_state).randint(1 << 31))
        draws = self._posterior.deviations(X, mean[0].size * n_samples, rng)
        draws += math.sqrt(self._white) * rng.standard_normal(draws.shape)
        spread = np.reshape(self._spread, (*mean.shape[1:], 1))
        return mean[..., None] + spread * draws.reshape(*mean.shape, n_samples)
