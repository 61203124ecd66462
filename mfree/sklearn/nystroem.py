"""Nyström features."""

from typing import Any

import numpy as np
import scipy.sparse
import sklearn.kernel_approximation
from sklearn.base import clone
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

import mfree
from mfree.lowrank.landmarks import landmarks
from mfree.sklearn.kernels import pairwise_options

_ARRAYS = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}
_PANEL_ENTRIES = 1 << 20


class Nystroem(sklearn.kernel_approximation.Nystroem):
    """scikit-learn's `Nystroem`. For an RBF or Matérn kernel it chooses its points by randomly
    pivoted Cholesky rather than evenly, which approximates the kernel better.
    """

    def _options(self, X: Any) -> dict[str, Any] | None:
        gamma = (self.kernel_params or {}).get("gamma") if self.gamma is None else self.gamma
        return (
            None if scipy.sparse.issparse(X) else pairwise_options(self.kernel, gamma, X.shape[1])
        )

    def fit(self, X: Any, y: Any = None) -> "Nystroem":
        self._validate_params()
        points = validate_data(self, X, **_ARRAYS)
        if (options := self._options(points)) is None or self.n_components >= points.shape[0]:
            return super().fit(X)
        rng = np.random.default_rng(check_random_state(self.random_state).randint(1 << 31))
        chosen = landmarks(mfree.Kernel(points, **options), self.n_components, rng)
        plain = super(Nystroem, clone(self)).fit(points[chosen])
        self.components_, self.normalization_ = plain.components_, plain.normalization_
        self.component_indices_ = chosen[plain.component_indices_]
        self._n_features_out = self.n_components
        return self

    def transform(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        points = validate_data(self, X, reset=False, **_ARRAYS)
        if (options := self._options(points)) is None or scipy.sparse.issparse(self.components_):
            return super().transform(X)
        count = len(self.components_)
        features = np.empty((len(points), count), np.result_type(points, self.normalization_))
        for start in range(0, len(points), step := max(1, _PANEL_ENTRIES // count)):
            entries = mfree.Kernel(points[start : start + step], self.components_, **options)
            np.matmul(entries.toarray(), self.normalization_.T, out=features[start : start + step])
        return features
