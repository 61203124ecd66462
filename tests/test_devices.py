"""The array-API back end. The same tests run on a GPU, through each library that has one."""

import pickle
from functools import partial

import numpy as np
import pytest
import scipy.sparse
from backend_cases import SPECTRAL_CASES, check_matrix_functions, check_spectral_case
from devices import get, open_device, put, real_gpus
from helpers import (
    DTYPES,
    SKETCHES,
    assert_close,
    assert_orthonormal,
    draw,
    kernel_matrix,
    residuals,
)

import mfree
from mfree import gallery
from mfree.backends.array_api.device_space import DeviceSpace

N = 120
DEFINITE = gallery.with_eigenvalues(np.geomspace(1, 1e3, N))
KINDS = ["dense", "sparse", "function", "block function"]


@pytest.fixture(params=["torch-cpu", "imitated-cupy", *real_gpus()])
def device(request, monkeypatch):
    return open_device(request.param, monkeypatch)


@pytest.fixture(params=["torch-cpu", *real_gpus()])
def kernel_device(request, monkeypatch):
    return open_device(request.param, monkeypatch)


@pytest.fixture(params=["torch-cpu", *{"torch-cuda"}.intersection(real_gpus())])
def torch_device(request, monkeypatch):
    return open_device(request.param, monkeypatch)


def operator(device, matrix, kind="dense"):
    if "function" not in kind:
        stored = scipy.sparse.csr_array(matrix) if kind == "sparse" else matrix
        return mfree.asoperator(put(device, stored))
    forward, backward = put(device, matrix), put(device, matrix.conj().T)
    blocks = {"matmat": forward.__matmul__} if "block" in kind else {}
    return mfree.asoperator(
        forward.__matmul__, shape=matrix.shape, rmatvec=backward.__matmul__, like=forward, **blocks
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_products(rng, device, kind, dtype):
    matrix, x = draw(rng, (11, 7), dtype), draw(rng, (7, 3), dtype)
    A, y = operator(device, matrix, kind), draw(rng, 11, np.promote_types(dtype, "F"))
    assert A.dtype == dtype
    assert_close(get(device, A @ put(device, x)), matrix @ x)
    assert_close(get(device, A @ put(device, x.T).T), matrix @ x)
    assert_close(get(device, A.H @ put(device, y)), matrix.conj().T @ y)
    assert_close(get(device, A.T @ put(device, y)), matrix.T @ y)
    assert_close(get(device, A.toarray()), matrix)
    assert_close(get(device, mfree.Gram(A).diagonal()), (matrix.conj().T @ matrix).diagonal())
    assert_close(get(device, mfree.Centered(A).toarray()), matrix - matrix.mean(axis=0))
    assert_close(get(device, mfree.Dilation(A).toarray())[:11, 11:], matrix)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("kind", KINDS[:3])
def test_solves(rng, device, kind, dtype):
    matrix = gallery.with_eigenvalues(np.geomspace(1, 30, 60), dtype=dtype)
    huge = 1e170 if np.finfo(dtype).bits == 64 else 1e30
    b, scales = draw(rng, (60, 3), dtype), np.array([1 / huge, 1, huge], np.finfo(dtype).dtype)
    A, given = operator(device, matrix, kind), put(device, b * scales)
    for function in (mfree.solve, mfree.minres):
        x = get(device, function(A, given).x)
        assert x.dtype == dtype
        assert residuals(matrix, x / scales, b).max() < np.finfo(dtype).eps ** 0.5
    assert (get(device, given) == b * scales).all()


def test_the_solvers_options(rng, device):
    A, b, diagonal = put(device, DEFINITE), rng.random(N), put(device, DEFINITE.diagonal())
    given, shifts = put(device, b), np.array([0.0, 5.0])
    path = mfree.solve(A, given, shift=put(device, shifts))
    for shift, x in zip(shifts, get(device, path.x), strict=True):
        assert residuals(DEFINITE + shift * np.eye(N), x, b) < 1.5e-8
    assert mfree.solve(A, given, shift=shifts, x0=path.x, rtol=1e-7).iterations == 0
    for x in (
        mfree.solve(lambda v: A @ v, given).x,
        mfree.pcg(A, given, preconditioner=lambda r: r / diagonal).x,
        mfree.pcg(A, b, preconditioner="jacobi").x,
        mfree.Inverse(A) @ given,
        pickle.loads(pickle.dumps(mfree.solve(A, given, preconditioner="jacobi"))).x,
    ):
        assert residuals(DEFINITE, get(device, x), b) < 1.5e-8
    L = gallery.graph_laplacian(gallery.power_law_graph(N))
    options = {"nullspace": put(device, np.ones(N)), "rtol": 1e-12}
    x = mfree.solve(put(device, L), put(device, L @ b), **options).x
    assert_close(get(device, x), b - b.mean(), 1e6)


@pytest.mark.parametrize("shape", [(90, 30), (30, 90)])
@pytest.mark.parametrize("kind", KINDS[:3])
def test_least_squares_and_svd(rng, device, kind, shape):
    matrix, b = draw(rng, shape, np.complex128), draw(rng, shape[0])
    A = operator(device, matrix, kind)
    x = mfree.lstsq(A, put(device, b), rtol=1e-13).x
    assert_close(get(device, x), np.linalg.lstsq(matrix, b)[0], 1e5)
    result, (U, s, Vh) = mfree.svd(A, 4, rtol=1e-11), np.linalg.svd(matrix)
    assert (abs(get(device, result.s) - s[:4]) <= result.value_bounds).all()
    assert_close(get(device, result.U * result.s @ result.Vh), U[:, :4] * s[:4] @ Vh[:4], 1e6)
    assert "4 values" in repr(result)


@pytest.mark.parametrize("case", SPECTRAL_CASES)
def test_spectra(device, case):
    there, back = partial(put, device), partial(get, device)
    check_spectral_case(case, there, there, back, back)


@pytest.mark.parametrize("sketch", SKETCHES)
@pytest.mark.parametrize("dtype", [np.float64, np.complex64])
def test_nystrom(device, sketch, dtype):
    matrix = gallery.with_eigenvalues(0.6 ** np.arange(N), dtype=dtype)
    found = mfree.nystrom(put(device, matrix), 10, sketch=sketch).grow(16)
    U, values = get(device, found.U), get(device, found.eigenvalues)
    assert_orthonormal(U)
    assert np.linalg.norm(matrix - U * values @ U.conj().T, 2) <= min(found.error, 2 * 0.6**16)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_estimates(device, kind):
    matrix = gallery.with_eigenvalues(np.linspace(2, 3, 300))
    A = operator(device, matrix, kind)
    # A device's draws are its own, so the test allows for the interval that misses.
    for estimate, truth in [
        (mfree.trace(A, rtol=1e-2), np.trace(matrix)),
        (mfree.logdet(A, rtol=1e-2, preconditioner=None), np.linalg.slogdet(matrix)[1]),
        (mfree.logdet(A, shift=1, rtol=1e-8), np.linalg.slogdet(matrix + np.eye(300))[1]),
    ]:
        assert abs(estimate.value - truth) <= max(2 * estimate.error, 1e-10)


def test_matrix_functions(device):
    check_matrix_functions(partial(put, device), partial(put, device), partial(get, device))


@pytest.mark.parametrize("dtype", DTYPES)
def test_draws_have_unit_variance(device, dtype):
    space, rng = DeviceSpace(device, 20_000), np.random.default_rng(0)
    for signs in (False, True):
        draws = get(device, space.export(space.random(3, np.dtype(dtype), rng, signs=signs)))
        assert abs(draws.conj().T @ draws / 20_000 - np.eye(3)).max() < 0.05
        assert np.allclose(abs(draws), 1) == signs


def test_images(rng, device):
    weights, image = 1 + rng.random((5, 6)), rng.random((5, 6))
    scale = put(device, weights).__mul__
    A = mfree.asoperator(scale, like=put(device, image), hermitian=True)
    assert_close(get(device, mfree.solve(A, put(device, image), rtol=1e-14).x), image / weights)


def test_bad_input(device):
    A, ones = operator(device, DEFINITE), put(device, np.ones(N))
    for error, message, call in [
        (ValueError, "NaN", lambda: operator(device, DEFINITE * np.nan)),
        (ValueError, "NaN", lambda: operator(device, DEFINITE * np.nan, "sparse")),
        (ValueError, "2-D", lambda: mfree.asoperator(ones)),
        (ValueError, "NaN", lambda: mfree.solve(A, ones * np.inf)),
        (ValueError, r"has shape \(119,\)", lambda: mfree.solve(A, ones[1:])),
        (ValueError, "returned NaN", lambda: mfree.solve(lambda v: v * np.nan, ones)),
        (ValueError, "returned shape", lambda: mfree.solve(lambda v: v[1:], ones)),
        (TypeError, "same kind of vector", lambda: A + DEFINITE),
        (TypeError, "same kind of vector", lambda: A @ mfree.asoperator(DEFINITE)),
        (TypeError, "same kind of vector", lambda: mfree.Kronecker(A, A)),
        (TypeError, "same kind of vector", lambda: mfree.pcg(A, ones, preconditioner=DEFINITE)),
        (
            MemoryError,
            "the device has",
            lambda: mfree.svd(mfree.Diagonal(put(device, np.ones(10**6)))),
        ),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "kind", ["gaussian", "matern12", "matern32", "matern52", lambda r: 1 / (1 + r)]
)
def test_kernel_products(rng, kernel_device, kind, dtype):
    device, X, Y = kernel_device, draw(rng, (700, 11), dtype), draw(rng, (333, 11), dtype)
    options = {"kind": kind, "lengthscale": np.linspace(2, 5, 11), "variance": 2.5}
    for other in (None, Y):
        K = mfree.Kernel(put(device, X), None if other is None else put(device, Y), **options)
        matrix = kernel_matrix(X, other, **options)
        V, u = draw(rng, (K.shape[1], 5), dtype), draw(rng, 700, np.promote_types(dtype, "F"))
        assert_close(get(device, K @ put(device, V)), matrix @ V)
        assert_close(get(device, K.H @ put(device, u)), matrix.T @ u)
        assert_close(get(device, K.columns([5, 300])), matrix[:, [5, 300]])


@pytest.mark.parametrize(
    ("kind", "scale", "dimension"), [("gaussian", 0.3, 2), ("matern12", 0.3, 6)]
)
def test_kernel_solve_and_logdet(rng, kernel_device, monkeypatch, kind, scale, dimension):
    monkeypatch.setattr("mfree.backends.array_api.device_space._GPU_SPEED", 1.0)
    device, X, y = kernel_device, rng.random((2500, dimension)), rng.random(2500)
    noise = 1e-3 * (1 + rng.random(2500))
    K = mfree.Kernel(put(device, X), kind=kind, lengthscale=scale)
    K = K + mfree.Diagonal(put(device, noise))
    matrix = kernel_matrix(X, kind=kind, lengthscale=scale) + np.diag(noise)
    solution = mfree.solve(K, put(device, y))
    assert ("Vecchia" in solution.method) == (kind != "gaussian")
    assert solution.iterations < 50
    assert residuals(matrix, get(device, solution.x), y) < 1.5e-8
    estimate = mfree.logdet(K, preconditioner=solution.preconditioner)
    truth = 2 * np.log(np.linalg.cholesky(matrix).diagonal()).sum()
    assert abs(estimate.value - truth) <= 2 * estimate.error <= 2e-3 * abs(truth)


@pytest.mark.parametrize("preconditioner", ["auto", None])
def test_the_likelihood(rng, kernel_device, preconditioner):
    X, y, kernel = rng.random((300, 2)), rng.random(300), {"lengthscale": [0.2, 0.3], "variance": 2}
    K, given = mfree.Kernel(put(kernel_device, X), **kernel), put(kernel_device, y)
    ours = mfree.gaussian_likelihood(K, given, noise=0.5, preconditioner=preconditioner)
    exact = mfree.gaussian_likelihood(mfree.Kernel(X, **kernel), y, noise=0.5)
    errors = np.hstack(ours.gradient) - np.hstack(exact.gradient)
    assert abs(ours.value - exact.value) <= max(2 * ours.error, 1e-8)
    assert (abs(errors) <= np.maximum(2 * np.hstack(ours.gradient_error), 1e-8)).all()


def test_a_hessian_vector_product(rng, torch_device):
    import torch

    device, data, start = torch_device, draw(rng, (200, 30)), draw(rng, 30) / 10
    features, weights = put(device, data), put(device, start).requires_grad_()
    loss = torch.nn.functional.softplus(features @ weights).sum()
    (gradient,) = torch.autograd.grad(loss, weights, create_graph=True)
    H = mfree.asoperator(
        lambda v: torch.autograd.grad(gradient, weights, v, retain_graph=True)[0], like=weights
    )
    hessian = data.T / (2 + 2 * np.cosh(data @ start)) @ data
    step = mfree.solve(H, gradient, rtol=1e-13).x
    assert not step.requires_grad
    assert_close(get(device, step), np.linalg.solve(hessian, get(device, gradient)), 1e4)


def test_pytorchs_other_dtypes_and_layouts(rng, torch_device):
    import torch

    device, matrix = torch_device, rng.integers(-3, 4, (9, 6)) * (rng.random((9, 6)) < 0.5)
    tensor = put(device, matrix)
    for given, dtype in [
        (tensor, np.float64),
        (tensor.to(torch.bfloat16), np.float32),
        (tensor.half(), np.float32),
        (tensor.to(torch.complex64).conj(), np.complex64),
        (tensor.double().to_sparse(), np.float64),
        (torch.nn.Parameter(tensor.float()), np.float32),
    ]:
        A = mfree.asoperator(given)
        assert A.dtype == dtype
        assert (get(device, A.toarray()) == matrix).all()
    assert (get(device, tensor[:, 0].float() @ A) == matrix[:, 0] @ matrix).all()
    with pytest.raises(TypeError, match="CPU or a CUDA device"):
        mfree.asoperator(tensor.to("meta"))
