"""The SciPy and scikit-learn drop-ins, beside the originals and beside mfree's own calls."""

import resource
import time
import warnings
from functools import partial

import numpy as np
import scipy.linalg
import scipy.sparse

import mfree
from mfree import compat, gallery
from perf import inputs, peers
from perf.harness import Case, Deadline, OutOfTime, Row, best_time


def _error(ours, theirs):
    return np.abs(ours - theirs).max() / np.abs(theirs).max()


def _prior(kind):
    from sklearn.gaussian_process.kernels import RBF, Matern, WhiteKernel

    return 1.0 * {"gaussian": RBF(1.0), "matern32": Matern(1.0, nu=1.5)}[kind] + WhiteKernel(0.1)


def _exact_likelihood(X, y, kind, variance, lengthscale, noise):
    matrix = peers.shifted_kernel(X, noise, kind=kind, lengthscale=lengthscale, variance=variance)
    root = scipy.linalg.cholesky(matrix, lower=True, overwrite_a=True, check_finite=False)
    whitened = scipy.linalg.solve_triangular(root, y, lower=True, check_finite=False)
    return -whitened @ whitened / 2 - np.log(root.diagonal() * (2 * np.pi) ** 0.5).sum()


def agreement(name, kind, data, n=3000):
    from sklearn import decomposition, gaussian_process, kernel_ridge

    import mfree.sklearn as ours

    X, y, lengthscale = inputs.table(data, name, n + 1000)
    X, y, new = X[:n], y[:n], X[n:]
    options = {"kernel": "rbf", "gamma": 0.5 / lengthscale**2, "alpha": 1e-2}
    predictions = [m.KernelRidge(**options).fit(X, y).predict(new) for m in (ours, kernel_ridge)]
    k = max(X.shape[1] // 2, 1)
    pca = _error(
        ours.PCA(k, svd_solver="arpack").fit_transform(X), decomposition.PCA(k).fit_transform(X)
    )
    seconds, model = best_time(
        lambda: ours.GaussianProcessRegressor(_prior(kind)).fit(X, y), warm=False
    )
    row = Row(seconds)
    row.peers["scikit-learn"], theirs = best_time(
        lambda: gaussian_process.GaussianProcessRegressor(_prior(kind)).fit(X, y), warm=False
    )
    best = theirs.log_marginal_likelihood_value_
    reached = _exact_likelihood(X, y, kind, *np.exp(model.kernel_.theta))
    equal = ours.GaussianProcessRegressor(theirs.kernel_, optimizer=None).fit(X, y)
    (mean, deviation), expected = (m.predict(new, return_std=True) for m in (equal, theirs))
    row.note = (
        f"ridge {_error(*predictions):.0e}; PCA {pca:.0e}; means {_error(mean, expected[0]):.0e}; "
        f"deviations {np.abs(deviation / expected[1] - 1).max():.0e}; "
        f"likelihood {reached:.2f} against {best:.2f}"
    )
    return row


def ridge(name, alpha, data, n=15_000):
    from sklearn import kernel_ridge

    from mfree.sklearn import KernelRidge

    X, y, lengthscale = inputs.table(data, name, n + 1000)
    options = {"kernel": "rbf", "gamma": 0.5 / lengthscale**2, "alpha": alpha}

    def run(kind, rows=n):
        return kind(**options).fit(X[:rows], y[:rows]).predict(X[n:])

    run(KernelRidge, 7000)
    seconds, predictions = best_time(partial(run, KernelRidge), warm=False)
    row = Row(seconds)
    call = partial(run, kernel_ridge.KernelRidge)
    row.race("scikit-learn", call, lambda p: _error(predictions, p) < 1e-6, warm=False)
    return row


def _gpytorch_fit(X, y, kind, deadline, seen):
    """Adam on GPyTorch's defaults, as its documentation fits an exact process."""
    import gpytorch
    import torch

    X, y = torch.from_numpy(X), torch.from_numpy(y)
    kernels = gpytorch.kernels
    shape = kernels.RBFKernel() if kind == "gaussian" else kernels.MaternKernel(1.5)

    class Model(gpytorch.models.ExactGP):
        def __init__(self):
            super().__init__(X, y, gpytorch.likelihoods.GaussianLikelihood())
            self.kernel = kernels.ScaleKernel(shape)

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(x.new_zeros(len(x)), self.kernel(x))

    model = Model().double()
    model.kernel.outputscale, shape.lengthscale, model.likelihood.noise = 1.0, 1.0, 0.1
    objective = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.3)
    while True:
        optimizer.zero_grad()
        (-objective(model(X), y)).backward()
        optimizer.step()
        parameters = model.kernel.outputscale, shape.lengthscale, model.likelihood.noise
        seen.append([p.item() for p in parameters])
        deadline()


def process_fit(name, kind, data, n=8000):
    """A peer is stopped at 7.5 times our time, and judged by the last parameters that it tried."""
    import scipy.optimize
    from sklearn import gaussian_process

    from mfree.sklearn import GaussianProcessRegressor

    X, y, _ = inputs.table(data, name, n)
    GaussianProcessRegressor(_prior(kind), optimizer=None).fit(X[:6000], y[:6000])
    seconds, model = best_time(lambda: GaussianProcessRegressor(_prior(kind)).fit(X, y), warm=False)
    reached = _exact_likelihood(X, y, kind, *np.exp(model.kernel_.theta))
    row = Row(seconds, note=f"likelihood {reached:.1f}")

    def by_sklearn(X, y, kind, deadline, seen):
        def optimizer(loss, theta, bounds):
            def watched(theta):
                seen.append(np.exp(theta))
                deadline()
                return loss(theta)

            scipy.optimize.minimize(watched, theta, method="L-BFGS-B", jac=True, bounds=bounds)
            raise OutOfTime

        gaussian_process.GaussianProcessRegressor(_prior(kind), optimizer=optimizer).fit(X, y)

    for peer, fit in {"scikit-learn": by_sklearn, "GPyTorch": _gpytorch_fit}.items():
        seen, start = [], time.perf_counter()
        try:
            with warnings.catch_warnings(action="ignore"):
                fit(X, y, kind, Deadline(7.5 * seconds), seen)
        except OutOfTime:
            row.peers[peer] = min(time.perf_counter() - start, 7.5 * seconds)
        theirs = _exact_likelihood(X, y, kind, *seen[-1])
        if theirs < reached - 0.005 * abs(reached):
            row.stopped.append(peer)
        row.note += f"; {peer} was at {theirs:.1f}"
    return row


def components(name, data, k=50):
    from sklearn import decomposition

    from mfree.sklearn import PCA

    counts = inputs.matrix(data, name).T.tocsr()
    seconds, scores = best_time(lambda: PCA(k).fit_transform(counts))
    row = Row(seconds)
    row.race(
        "scikit-learn",
        lambda: decomposition.PCA(k).fit_transform(counts),
        lambda s: _error(scores, s) < 1e-6,
    )
    return row


def process_map(data, n=50_000):
    from mfree.sklearn import GaussianProcessRegressor

    X, y, _ = inputs.table(data, "modis_temps", None)
    axes = (np.linspace(X[:, i].min(), X[:, i].max(), size) for i, size in enumerate((400, 250)))
    grid = np.column_stack([a.ravel() for a in np.meshgrid(*axes)])
    start = time.perf_counter()
    model = GaussianProcessRegressor(_prior("matern32")).fit(X[:n], y[:n])
    fitting = time.perf_counter() - start
    deviations = model.predict(grid, return_std=True)[1]
    row, peak = Row(time.perf_counter() - start), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    least_certain = np.argsort(deviations)[-2000::250]
    rows = np.append(np.random.default_rng(1).choice(len(grid), 24), least_certain)
    excess = deviations[rows] / model.predict(grid[rows], return_std=True)[1] - 1
    held_out = np.sqrt(np.mean((model.predict(X[n:]) - y[n:]) ** 2))
    row.note = (
        f"{fitting:.0f} s of it to fit; {peak / 1e6:.1f} GB; deviations at most {excess.max():.2%} "
        f"above exact solves at 32 other points; held-out error {held_out:.3f}"
    )
    return row


def overhead(name, data):
    L, S = gallery.laplacian((40, 40, 40)), gallery.power_law_graph(30_000)
    b, tall = np.cos(np.arange(64_000.0)), scipy.sparse.vstack([L, L @ L / 6]).tocsr()
    ours, native = {
        "cg": (lambda: compat.cg(L, b, rtol=1e-8), lambda: mfree.solve(L, b, rtol=1e-8)),
        "minres": (lambda: compat.minres(L, b, rtol=1e-8), lambda: mfree.minres(L, b, rtol=1e-8)),
        "lsqr": (
            lambda: compat.lsqr(tall, np.tile(b, 2), 0.1),
            lambda: mfree.lstsq(tall, np.tile(b, 2), shift=0.01, rtol=1e-6),
        ),
        "svds": (lambda: compat.svds(S, 10, tol=1e-8), lambda: mfree.svd(S, 10, rtol=1e-8)),
        "eigsh": (
            lambda: compat.eigsh(S, 10, which="LA", tol=1e-8),
            lambda: mfree.eigh(S, 10, rtol=1e-8),
        ),
    }[name]
    row = Row(best_time(ours, budget=1.5)[0])
    row.peers["native"] = best_time(native, budget=1.5)[0]
    return row


def _cases(function, settings):
    return [
        Case(
            ", ".join(map(str, setting)),
            partial(function, *setting),
            setting[0] in [*inputs.TABLES, "pbmc_facs"],
        )
        for setting in settings
    ]


_SKLEARN = {"Ratio": ["scikit-learn"]}
SUITES = {
    "sklearn-agreement": (_cases(agreement, [("protein", "matern32")]), _SKLEARN),
    "sklearn-ridge": (
        _cases(ridge, [("protein", 1e-2), ("kin40k", 1e-1), ("uniform 3-D", 1.0)]),
        _SKLEARN,
    ),
    "sklearn-process": (
        _cases(process_fit, [("modis_temps", "matern32"), ("kin40k", "gaussian")]),
        {"Ratio": ["scikit-learn", "GPyTorch"]},
    ),
    "sklearn-pca": (_cases(components, [("pbmc_facs",)]), _SKLEARN),
    "sklearn-map": ([Case("modis_temps, n = 50,000", process_map, True)], {}),
    "compat": (_cases(overhead, [(name,) for name in compat.__all__]), {"Ratio": ["native"]}),
}
