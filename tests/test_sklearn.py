"""`mfree.sklearn` beside scikit-learn itself."""

import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import draw, relative_error
from sklearn import decomposition, gaussian_process, kernel_approximation, kernel_ridge
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, DotProduct, Matern, WhiteKernel
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from mfree import gallery
from mfree.regression import posterior
from mfree.sklearn import PCA, GaussianProcessRegressor, KernelRidge, Nystroem
from mfree.sklearn import kernel_ridge as our_ridge

X, NEW = np.split(gallery.points(1900, 2), [1200])
Y = np.column_stack([np.sin(7 * X[:, 0]) * X[:, 1], 3 + np.cos(4 * X.sum(axis=1))])
Y += 0.1 * np.random.default_rng(0).standard_normal(Y.shape)
NOISY = 1.5 * Matern([0.3, 0.5], nu=1.5) + WhiteKernel(0.02)


@pytest.fixture
def iterating(monkeypatch):
    monkeypatch.setattr(posterior, "DENSE_UP_TO", 0)
    monkeypatch.setattr(our_ridge, "_DENSE_UP_TO", 0)


@pytest.mark.filterwarnings("ignore")  # the checks provoke many, as they do from the originals
@pytest.mark.parametrize(
    "estimator",
    [
        KernelRidge(),
        KernelRidge(kernel="rbf"),
        PCA(),
        PCA(1, svd_solver="randomized"),
        Nystroem(),
        Nystroem(n_components=5),
        GaussianProcessRegressor(),
        GaussianProcessRegressor(1.0 * RBF() + WhiteKernel()),
    ],
    ids=repr,
)
def test_scikit_learns_own_checks(estimator, monkeypatch):
    monkeypatch.setattr(our_ridge, "_DENSE_UP_TO", 0)
    results = check_estimator(estimator)
    assert sum(result["status"] == "passed" for result in results) > 40


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kernel": "rbf", "alpha": 1e-3, "gamma": 5},
        {"kernel": "rbf", "alpha": np.array([0.1, 2])},
        {"kernel": Matern(0.4, nu=2.5), "alpha": 0.01},
        {"kernel": "poly"},
    ],
    ids=str,
)
@pytest.mark.parametrize("is_weighted", [False, True])
def test_kernel_ridge(options, is_weighted):
    weights = 0.5 * (np.arange(1200) % 11) if is_weighted else None
    ours = KernelRidge(**options).fit(X, Y, weights)
    theirs = kernel_ridge.KernelRidge(**options).fit(X, Y, weights)
    assert relative_error(ours.dual_coef_, theirs.dual_coef_) < 1e-6
    assert relative_error(ours.predict(NEW), theirs.predict(NEW)) < 1e-6


@pytest.mark.parametrize("wrap", [np.asarray, scipy.sparse.csr_matrix, pd.DataFrame])
@pytest.mark.parametrize("whiten", [False, True])
def test_pca(wrap, whiten, rng):
    counts = rng.poisson(np.exp(draw(rng, (700, 4)) @ draw(rng, (4, 550)) / 2 - 2))
    ours, theirs = PCA(8, whiten=whiten), decomposition.PCA(8, whiten=whiten, svd_solver="full")
    expected = theirs.fit_transform(counts)
    assert relative_error(ours.fit_transform(wrap(counts)), expected) < 1e-7
    assert relative_error(ours.transform(wrap(counts)), expected) < 1e-7
    for name, value in vars(theirs).items():
        if name.endswith("_"):
            assert relative_error(getattr(ours, name), np.asarray(value)) < 1e-7, name


def test_nystroem_approximates_better_than_even_sampling():
    points = gallery.points(1500, 3, kind="clustered")
    errors = []
    for kind in (Nystroem, kernel_approximation.Nystroem):
        model = kind(gamma=2, n_components=150, random_state=0).fit(points)
        features = model.transform(points)
        assert np.array_equal(points[model.component_indices_], model.components_)
        errors.append(np.linalg.norm(features @ features.T - rbf_kernel(points, gamma=2)))
    assert errors[0] < errors[1] / 2


@pytest.mark.parametrize("seed", range(3))
def test_nystroem_finds_the_few_points_that_are_left_to_explain(seed):
    points = gallery.points(20_000, 1)
    points[:3, 0] = 50, 100, 150
    model = Nystroem(gamma=1, n_components=20, random_state=seed).fit(points)
    assert len(set(model.component_indices_)) == 20
    assert {0, 1, 2} <= set(model.component_indices_)


@pytest.mark.parametrize("is_dense", [True, False])
@pytest.mark.parametrize(
    ("kernel", "y", "options"),
    [
        (NOISY, Y[:, 0], {}),
        (RBF(0.2), Y, {"alpha": np.linspace(0.01, 0.1, 1200), "normalize_y": True}),
        (2 * (Matern(0.5, nu=0.5) + WhiteKernel(0.1)), Y[:, :1], {"normalize_y": True}),
    ],
    ids=["ARD", "two targets", "nested"],
)
def test_gaussian_process_at_equal_hyperparameters(kernel, y, options, is_dense, request):
    if not is_dense:
        request.getfixturevalue("iterating")
    kinds = GaussianProcessRegressor, gaussian_process.GaussianProcessRegressor
    ours, theirs = (kind(kernel, optimizer=None, **options).fit(X, y) for kind in kinds)
    ours = pickle.loads(pickle.dumps(ours))
    (mean, deviation), expected = (m.predict(NEW, return_std=True) for m in (ours, theirs))
    assert (mean.shape, deviation.shape) == (expected[0].shape, expected[1].shape)
    assert relative_error(mean, expected[0]) < 1e-6
    assert np.abs(deviation / expected[1] - 1).max() < 0.01
    assert relative_error(*(m.predict(NEW[:9], return_cov=True)[1] for m in (ours, theirs))) < 1e-4
    assert ours.sample_y(NEW[:9], 4).shape == theirs.sample_y(NEW[:9], 4).shape


@pytest.mark.parametrize(
    "kernel",
    [
        NOISY,
        ConstantKernel(2, "fixed") * RBF(0.3) * 0.7 + WhiteKernel(0.1) + 0.5 * WhiteKernel(0.2),
        1.2 * (Matern(0.4, "fixed", nu=2.5) + WhiteKernel(0.1)),
        RBF(0.3) + DotProduct() + WhiteKernel(0.1),
    ],
    ids=str,
)
def test_likelihood_and_its_gradient(kernel):
    kinds = GaussianProcessRegressor, gaussian_process.GaussianProcessRegressor
    models = [kind(kernel, optimizer=None).fit(X[:300], Y[:300]) for kind in kinds]
    ours, theirs = (m.log_marginal_likelihood(kernel.theta + 0.1, True) for m in models)
    assert ours[0] == pytest.approx(theirs[0], rel=1e-9)
    assert np.allclose(ours[1], theirs[1], rtol=1e-6)


@pytest.mark.parametrize("kernel", [NOISY, 1.0 * RBF() + WhiteKernel()], ids=str)
def test_fit_reaches_scikit_learns_optimum(kernel):
    ours = GaussianProcessRegressor(kernel).fit(X[:400], Y[:400, 0])
    theirs = gaussian_process.GaussianProcessRegressor(kernel).fit(X[:400], Y[:400, 0])
    reached = theirs.log_marginal_likelihood(ours.kernel_.theta)
    assert reached > theirs.log_marginal_likelihood_value_ - 0.01
    assert ours.log_marginal_likelihood_value_ == pytest.approx(reached)


def test_draws_on_many_points_have_the_posteriors_moments():
    model = GaussianProcessRegressor(Matern(0.2, nu=0.5), alpha=0.05, optimizer=None)
    model.fit(X[:150], Y[:150, 0])
    points = gallery.points(1001, rng=3)
    mean, covariance = model.predict(points, return_cov=True)
    root = np.linalg.cholesky(covariance[:200, :200])
    whitened = np.linalg.solve(root, model.sample_y(points, 16)[:200] - mean[:200, None])
    assert abs(whitened.mean()) < 0.06
    assert whitened.var() == pytest.approx(1, abs=0.1)


def test_dataframes_in_a_pipeline_under_a_parallel_search():
    frame = pd.DataFrame(np.vstack([X, X[:900] + 1e-3]), columns=["east", "north"])
    pipeline = make_pipeline(StandardScaler(), PCA(2), KernelRidge(kernel="rbf"))
    search = GridSearchCV(pipeline, {"kernelridge__alpha": [0.1, 1e4]}, cv=2, n_jobs=2)
    search.fit(frame, pd.Series(np.append(Y[:, 0], Y[:900, 0])))
    assert search.best_params_ == {"kernelridge__alpha": 0.1}
    assert search.best_score_ > 0.85


def test_kernel_ridge_on_small_integers(rng):
    pixels = rng.integers(256, size=(1500, 4), dtype=np.uint8)
    labels = (pixels[:, 0] > 99).astype(np.int8)
    expected = pixels @ np.linalg.lstsq(pixels.astype(float), labels, rcond=None)[0]
    assert relative_error(KernelRidge().fit(pixels, labels).predict(pixels), expected) < 1e-5


def test_float32_pca_beside_a_column_of_timestamps(rng):
    table = draw(rng, (700, 6)) @ draw(rng, (6, 550)) + draw(rng, (700, 550))
    table[:, 0] = 1.7e9 + 3e7 * rng.random(700)
    table = table.astype(np.float32)
    expected = decomposition.PCA(4, svd_solver="full").fit(table.astype(float)).singular_values_
    assert np.allclose(PCA(4).fit(table).singular_values_, expected, rtol=1e-3)


def test_deviations_beyond_the_data_are_not_overstated(iterating):
    new = np.vstack([gallery.points(2000, rng=1), 1 + 0.3 * gallery.points(10)])
    kinds = GaussianProcessRegressor, gaussian_process.GaussianProcessRegressor
    models = [kind(RBF(0.3) + WhiteKernel(0.01), optimizer=None).fit(X, Y[:, 0]) for kind in kinds]
    ours, theirs = (model.predict(new, return_std=True)[1] for model in models)
    assert np.abs(ours / theirs - 1).max() < 0.01
    assert len(pickle.dumps(models[0])) < 200_000
