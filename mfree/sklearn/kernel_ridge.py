"""Kernel ridge regression."""

from typing import Any

import numpy as np
import scipy.sparse
import sklearn.kernel_ridge
from sklearn.utils.validation import _check_sample_weight, check_is_fitted, validate_data

import mfree
from mfree.sklearn.kernels import pairwise_options

_DENSE_UP_TO = 1000
_ARRAYS = {"accept_sparse": ("csr", "csc")}


class KernelRidge(sklearn.kernel_ridge.KernelRidge):
    """scikit-learn's `KernelRidge`, which forms no matrix for a linear, RBF or Matérn kernel."""

    def _operator(self, X: Any, Y: Any) -> mfree.Operator | None:
        if isinstance(self.kernel, str) and self.kernel == "linear":
            left = mfree.asoperator(X, dtype=float)
            return left @ (left if Y is X else mfree.asoperator(Y, dtype=float)).H
        options = pairwise_options(self.kernel, self.gamma, X.shape[1])
        if options is None or scipy.sparse.issparse(X) or scipy.sparse.issparse(Y):
            return None
        return mfree.Kernel(np.asarray(X, float), None if Y is X else Y, **options)

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "KernelRidge":
        self._validate_params()
        points, targets = validate_data(self, X, y, multi_output=True, y_numeric=True, **_ARRAYS)
        weights = _check_sample_weight(sample_weight, points, dtype=np.float64)
        used = np.flatnonzero(weights)
        is_worth_it = len(used) > _DENSE_UP_TO and np.min(self.alpha) > 0 and weights.min() >= 0
        rows = points if len(used) == len(weights) else points[used]
        if not is_worth_it or (K := self._operator(rows, rows)) is None:
            return super().fit(X, y, sample_weight)

        columns = targets.reshape(len(weights), -1)
        if np.size(self.alpha) not in (1, columns.shape[1]):
            raise ValueError(
                f"alpha has {np.size(self.alpha)} entries for {columns.shape[1]} targets"
            )
        alphas = np.broadcast_to(self.alpha, columns.shape[1])
        coefficients = np.zeros(columns.shape)
        for alpha in np.unique(alphas):
            own = np.ix_(used, alphas == alpha)
            ridge = mfree.Diagonal(alpha / weights[used])
            coefficients[own] = mfree.solve(K + ridge, columns[own]).x
        dtype = np.float32 if points.dtype == np.float32 else np.float64
        self.dual_coef_, self.X_fit_ = coefficients.reshape(targets.shape).astype(dtype), points
        return self

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        points = validate_data(self, X, reset=False, **_ARRAYS)
        if (K := self._operator(points, self.X_fit_)) is None:
            return super().predict(X)
        return (K @ self.dual_coef_).astype(np.result_type(points.dtype, self.dual_coef_.dtype))
