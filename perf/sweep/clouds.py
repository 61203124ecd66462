"""Kernels and the scikit-learn estimators: a noisy spiral sheet that is curled into 6-D."""

from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse.linalg as sla

import mfree
from perf.sweep.contest import Contest, agrees, tolerance

_SHIFT, _LENGTHSCALE = 0.1, 1.2
_GAMMA = 0.5 / _LENGTHSCALE**2


class Cloud(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    new: np.ndarray  # further points
    tol: float

    def operator(self):
        return mfree.Kernel(self.X, lengthscale=_LENGTHSCALE)

    def formed(self):
        from sklearn.metrics.pairwise import rbf_kernel

        return rbf_kernel(self.X, self.X.copy(), _GAMMA)

    def root(self):
        matrix = self.formed()
        matrix[np.diag_indices(len(matrix))] += _SHIFT
        return scipy.linalg.cho_factor(matrix.T, overwrite_a=True, check_finite=False)


@lru_cache(maxsize=1)
def build(n, dtype):
    rng = np.random.default_rng(n)
    turn, height = 1 + 9 * rng.random(n + 200), 4 * rng.random(n + 200)
    sheet = np.column_stack([turn * np.cos(turn) / 3, turn * np.sin(turn) / 3, height])
    X = np.hstack([sheet, np.sin(sheet)]) + 0.2 * rng.standard_normal((n + 200, 6))
    y = np.sin(turn) * height + 0.3 * rng.standard_normal(n + 200)
    return Cloud(X[:n].astype(dtype), y[:n].astype(dtype), X[n:].astype(dtype), tolerance(dtype))


def _solve(cloud):
    return Contest(
        lambda: mfree.solve(cloud.operator(), cloud.y, shift=_SHIFT, rtol=cloud.tol).x,
        {"Cholesky": lambda: scipy.linalg.cho_solve(cloud.root(), cloud.y, check_finite=False)},
        agrees(30 * cloud.tol),
    )


def _logdet(cloud):
    return Contest(
        lambda: mfree.logdet(cloud.operator(), shift=_SHIFT).value,
        {"Cholesky": lambda: 2 * np.log(cloud.root()[0].diagonal()).sum(dtype=float)},
        agrees(3e-3),
    )


def _inverse(function, rtol, cloud):
    def by_cholesky():
        root = cloud.root()[0]
        inverse = scipy.linalg.get_lapack_funcs("trtri", [root])(root, overwrite_c=True)[0]
        entries = np.array([row[i:] @ row[i:] for i, row in enumerate(inverse)])
        return entries if function is mfree.diagonal else entries.sum(dtype=float)

    return Contest(
        lambda: function(cloud.operator(), "inv", shift=_SHIFT, rtol=rtol).value,
        {"Cholesky": by_cholesky},
        agrees(3 * rtol),
    )


def _eigh(cloud):
    return Contest(
        lambda: mfree.eigh(cloud.operator(), 10, rtol=cloud.tol).w,
        {"ARPACK": lambda: np.sort(sla.eigsh(cloud.formed(), 10, tol=cloud.tol)[0])},
        agrees(cloud.tol),
    )


def _nystrom(cloud):
    """The peer's evenly drawn columns approximate less well, which is not held against it."""

    def by_sklearn():
        from sklearn.kernel_approximation import Nystroem

        features = Nystroem(gamma=_GAMMA, n_components=110).fit_transform(cloud.X)
        values, vectors = np.linalg.eigh(features.T @ features)
        return values[:-101:-1], features @ vectors[:, :-101:-1]

    return Contest(
        lambda: mfree.nystrom(cloud.operator(), 100).eigenvalues,
        {"scikit-learn": lambda: by_sklearn()[0]},
        agrees(0.1),
    )


def _prior(bounds):
    from sklearn.gaussian_process import kernels

    shape = kernels.ConstantKernel(1.0, bounds) * kernels.RBF(_LENGTHSCALE, bounds)
    return shape + kernels.WhiteKernel(_SHIFT, bounds)


def _likelihood(cloud):
    from sklearn.gaussian_process import GaussianProcessRegressor

    model = GaussianProcessRegressor(_prior((1e-5, 1e5)), optimizer=None).fit(cloud.X, cloud.y)
    return Contest(
        lambda: mfree.gaussian_likelihood(cloud.operator(), cloud.y, noise=_SHIFT).value,
        {"scikit-learn": lambda: model.log_marginal_likelihood(model.kernel_.theta, True)[0]},
        lambda theirs, ours: abs(theirs - ours) < 3e-3 * max(abs(ours), len(cloud.y)),
    )


def _estimators(module, use, is_right):
    import importlib

    import mfree.sklearn

    theirs = importlib.import_module(f"sklearn.{module}")
    return Contest(partial(use, mfree.sklearn), {"scikit-learn": partial(use, theirs)}, is_right)


def _ridge(cloud):
    def use(module):
        model = module.KernelRidge(_SHIFT, kernel="rbf", gamma=_GAMMA)
        return model.fit(cloud.X, cloud.y).predict(cloud.new)

    return _estimators("kernel_ridge", use, agrees(100 * cloud.tol))


def _process(bounds, cloud):
    def use(module):
        model = module.GaussianProcessRegressor(_prior(bounds)).fit(cloud.X, cloud.y)
        return np.array(model.predict(cloud.new, return_std=True))

    return _estimators("gaussian_process", use, agrees(0.01))


def _features(cloud):
    def use(module):
        features = module.Nystroem(gamma=_GAMMA, n_components=100).fit_transform(cloud.X)
        return np.vdot(features, features)

    return _estimators("kernel_approximation", use, agrees(0.2))


def _components(cloud):
    """Ten components of 1,500 random cosine features, as an array."""
    rng = np.random.default_rng(0)
    table = np.cos(
        cloud.X @ rng.standard_normal((6, 1500)).astype(cloud.X.dtype) + cloud.y[:, None]
    )

    def use(module):
        return module.PCA(10, random_state=0).fit(table).explained_variance_

    return _estimators("decomposition", use, agrees(0.01))


CONTESTS = {
    "solve": _solve,
    "logdet": _logdet,
    "trace": partial(_inverse, mfree.trace, 1e-3),
    "diagonal": partial(_inverse, mfree.diagonal, 0.05),
    "eigh": _eigh,
    "nystrom": _nystrom,
    "gaussian_likelihood": _likelihood,
    "KernelRidge": _ridge,
    "GaussianProcessRegressor, fixed": partial(_process, "fixed"),
    "GaussianProcessRegressor, fitted": partial(_process, (1e-5, 1e5)),
    "Nystroem": _features,
    "PCA": _components,
}
# scikit-learn's Gaussian process works in float64, and its gradient needs 16 GB at n = 20,000.
_DENSE = ["gaussian_likelihood", *(name for name in CONTESTS if "Process" in name)]
SETTINGS = [
    (name, n, dtype)
    for n in (200, 2000, 20_000)
    for dtype in ("float32", "float64")
    for name in CONTESTS
    if name not in _DENSE or (dtype == "float64" and n < 20_000)
]
SETTINGS += [(name, 10**6, "float64") for name in ("nystrom", "Nystroem")]
