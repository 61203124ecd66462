"""Principal component analysis."""

import numbers
from typing import Any

import numpy as np
import scipy.sparse
import sklearn.decomposition
from sklearn.utils import check_random_state
from sklearn.utils.extmath import svd_flip
from sklearn.utils.sparsefuncs import mean_variance_axis
from sklearn.utils.validation import validate_data

import mfree
from mfree.resolved.searches import resolved_svd


def _moments(X: Any) -> tuple[np.ndarray, np.ndarray]:
    """The columns' means and variances. Sums in float32 would lose a spread beside its offset."""
    if not scipy.sparse.issparse(X):
        return X.mean(0, np.float64), X.var(0, np.float64)
    entries = X.astype(np.float64, copy=not X.has_canonical_format)
    entries.sum_duplicates()
    return mean_variance_axis(entries, 0)


class PCA(sklearn.decomposition.PCA):
    """scikit-learn's `PCA`, with `mfree.svd` wherever that would use ARPACK or a randomized SVD.

    The components are converged, so the options that tune the randomized SVD have no effect.
    """

    def _is_truncated(self, X: Any) -> bool:
        (m, n), k = X.shape, self.n_components
        if not isinstance(k, numbers.Integral) or not 0 < int(k) < min(m, n):
            return False
        if scipy.sparse.issparse(X):
            return self.svd_solver in ("auto", "arpack")
        if self.svd_solver != "auto":
            return self.svd_solver in ("arpack", "randomized")
        is_tall = n <= 1000 and m >= 10 * n  # where forming the covariance is fastest
        return not is_tall and max(m, n) > 500 and int(k) < 0.8 * min(m, n)

    def _fit_by_mfree(self, X: Any) -> np.ndarray | None:
        """Returns the left singular vectors, or None where LAPACK is the better way."""
        self._validate_params()
        X = validate_data(self, X, dtype=[np.float64, np.float32], accept_sparse=("csr", "csc"))
        if not self._is_truncated(X):
            return None
        (m, n), k = X.shape, int(self.n_components)
        self.mean_, variances = (moment.astype(X.dtype) for moment in _moments(X))
        seed = self.random_state
        rng = None if seed is None else check_random_state(seed).randint(1 << 31)
        rtol = self.tol or float(np.finfo(X.dtype).eps) ** 0.6
        U, s, Vh = resolved_svd(X, k, mfree.Centered, rtol=rtol, rng=rng)
        U, self.components_ = svd_flip(U, np.ascontiguousarray(Vh), u_based_decision=False)
        total = variances.sum() * m / (m - 1)
        self.n_samples_, self.n_components_, self.singular_values_ = m, k, s
        self.explained_variance_ = s**2 / (m - 1)
        self.explained_variance_ratio_ = self.explained_variance_ / total
        self.noise_variance_ = max(total - self.explained_variance_.sum(), 0) / (min(m, n) - k)
        return U

    def fit(self, X: Any, y: Any = None) -> "PCA":
        return super().fit(X) if self._fit_by_mfree(X) is None else self

    def fit_transform(self, X: Any, y: Any = None) -> np.ndarray:
        if (U := self._fit_by_mfree(X)) is None:
            return super().fit_transform(X)
        return U * ((self.n_samples_ - 1) ** 0.5 if self.whiten else self.singular_values_)
