"""The CUDA kernels: run under Numba's simulator and on any real GPU, and compiled to PTX."""

import os
import re
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import numba
import numpy as np
import pytest
from devices import get, open_device, put, real_gpus
from helpers import assert_close, draw, kernel_matrix, residuals

import mfree
from mfree.backends.radial import RADIAL_FUNCTIONS

IS_SIMULATED = numba.config.ENABLE_CUDASIM
KINDS = [
    *RADIAL_FUNCTIONS,
    lambda r: np.exp(-np.abs(r)) * np.cos(r) ** 2 / np.sqrt(1 + np.power(r, 1.5)),
]


def _shared_array(block, shape, dtype):
    """The simulator's own looks and then stores, so two threads can get different arrays."""
    return block._allocations.setdefault(sys._getframe(1).f_lineno, np.full(shape, np.nan, dtype))


@pytest.fixture(params=["imitated-cupy"] if IS_SIMULATED else real_gpus())
def device(request, monkeypatch):
    from mfree.backends.cuda import fused, launch

    if IS_SIMULATED:  # where each CUDA thread is a Python thread, and each block runs by itself
        sys.setswitchinterval(1e-5)
        monkeypatch.setattr("numba.cuda.simulator.kernelapi.FakeCUDAShared.array", _shared_array)
        monkeypatch.setattr(launch, "_FEWEST_BLOCKS", 2)
        monkeypatch.setattr(launch, "_THREADS_FOR_COLUMNS", 8)
        if "real_geometry" not in request.node.name:
            tiny = dict.fromkeys(fused.GEOMETRIES, fused.Geometry(4, 2))
            monkeypatch.setattr(fused, "GEOMETRIES", tiny)
    return open_device(request.param, monkeypatch)


def tile_of(dtype):
    from mfree.backends.cuda import fused

    return fused.GEOMETRIES[np.dtype(dtype)].tile


def check_products(device, X, Y, V, **options):
    K = mfree.Kernel(put(device, X), None if Y is None else put(device, Y), **options)
    matrix = kernel_matrix(X, Y, **options)
    assert_close(get(device, K @ put(device, V)), matrix @ V)
    return K, matrix


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("kind", KINDS)
def test_on_device_each_kind(rng, device, kind, dtype):
    X = draw(rng, (tile_of(dtype) + 3, 2), dtype)
    options = {"kind": kind, "lengthscale": 0.7, "variance": 2.5}
    K, matrix = check_products(device, X, None, draw(rng, len(X), dtype), **options)
    assert_close(get(device, K.columns([4, 0])), matrix[:, [4, 0]])


@pytest.mark.parametrize("tiles", [0.5, 3, 3.5])
@pytest.mark.parametrize("launches", ["one", "many"])
def test_on_device_every_tile_counts_once(rng, device, monkeypatch, tiles, launches):
    if launches == "many":
        monkeypatch.setattr("mfree.backends.cuda.launch._ENTRIES_PER_LAUNCH", 8 * tile_of("d") ** 2)
    X = rng.random(int(tiles * tile_of("d")))
    check_products(device, X, None, draw(rng, (len(X), 2)))


def test_on_device_two_sets_of_points_in_many_dimensions(rng, device):
    X, Y = draw(rng, (tile_of("d") + 1, 11)), draw(rng, (2 * tile_of("d") + 2, 11))
    options = {"kind": "matern32", "lengthscale": np.linspace(2, 9, 11)}
    K, matrix = check_products(device, X, Y, draw(rng, len(Y), np.complex128), **options)
    assert_close(get(device, K.H @ put(device, X[:, 0])), matrix.T @ X[:, 0])
    assert_close(get(device, (1j * K).columns([3])), 1j * matrix[:, [3]])


def test_on_device_near_points_far_from_the_origin(device):
    X = np.array([0, 1e9, 1e9 + 1, 1e9 + 1])
    K, matrix = check_products(device, X, None, np.eye(4), lengthscale=0.9)
    assert_close(get(device, K.toarray()), matrix)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the simulator divides with NumPy
def test_on_device_a_function_that_gives_nan(device):
    K = mfree.Kernel(put(device, np.arange(3.0)), kind=lambda r: np.sin(r) / r)
    with pytest.raises(ValueError, match="NaN"):
        K @ put(device, np.ones(3))


def test_on_device_a_solve(rng, device):
    X, y = rng.random((14, 2)), rng.random(14)
    K = mfree.Kernel(put(device, X))
    solution = mfree.solve(K, put(device, y), shift=0.1, preconditioner=mfree.nystrom(K, 14))
    assert residuals(kernel_matrix(X) + 0.1 * np.eye(14), get(device, solution.x), y) < 1.5e-8


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_on_device_in_the_real_geometry(rng, device, dtype):
    X = rng.random(tile_of(dtype) + 1).astype(dtype)
    check_products(device, X, None, draw(rng, len(X), dtype))


@pytest.mark.skipif(IS_SIMULATED, reason="this is the simulator's run")
def test_under_the_simulator():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "on_device"]
    environment = os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}
    run = subprocess.run([*command, __file__], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert " passed" in run.stdout


@pytest.mark.skipif(IS_SIMULATED, reason="the simulator compiles nothing")
@pytest.mark.parametrize("dtype", [np.dtype("f"), np.dtype("d")], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_compiled_to_ptx(monkeypatch, kind, dtype):
    if not list(metadata.distributions(name="numba-cuda")):
        pytest.skip("needs numba-cuda and the CUDA compiler")
    from numba import cuda

    from mfree.backends.cuda import fused

    # Compiling a device function asks which GPU there is.
    hopper = SimpleNamespace(compute_capability=(9, 0))
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: hopper)
    real, radial = numba.from_dtype(dtype), fused.radial_function(kind, dtype)
    points = real[:, ::1], real[:, ::1], real[::1]
    is_isotropic = KINDS.index(kind) % 2 == 0  # the kinds take turns, to compile both variants
    product = fused.product_kernel(radial, dtype, fused.GEOMETRIES[dtype], is_isotropic)
    for kernel, others in [
        (product, (real[:, ::1], real[:, :, :, ::1], numba.int64, numba.int64, numba.boolean)),
        (fused.columns_kernel(radial, dtype), (numba.int64[::1], real[:, ::1])),
    ]:
        options = {"cc": (9, 0), "fastmath": kernel.targetoptions["fastmath"]}
        ptx, _ = cuda.compile_ptx(kernel.py_func, (*points, *others), **options)
        assert ".entry" in ptx
        if isinstance(kind, str):
            assert ".local" not in ptx, "entries have left the registers"
            assert bool(re.search(r"\.f64", ptx)) == (dtype == np.float64)
