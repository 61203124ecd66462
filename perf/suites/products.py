"""Bare products, on operators that are built beforehand."""

from functools import cache, partial

import numba
import numpy as np
import scipy.fft
import scipy.linalg
import scipy.ndimage
import scipy.signal
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, aslinearoperator
from scipy.spatial.distance import cdist

import mfree
from mfree import gallery
from perf import inputs, peers
from perf.harness import Case, Row, best_time

_rng = np.random.default_rng(1)


def _race(ours, others, **options):
    seconds, expected = best_time(ours)
    row, tolerance = Row(seconds), 1e-2 if expected.dtype == np.float32 else 1e-6

    def agrees(result):
        error = np.abs(np.reshape(result, expected.shape) - expected).max()
        return error <= tolerance * np.abs(expected).max()

    for name, call in others.items():
        row.race(name, call, agrees, **options)
    return row


@cache
def _gemm_rate(dtype):
    square = _rng.random((2000, 2000), dtype)
    return 2 * 2000**3 / best_time(lambda: square @ square, budget=0.5)[0]


@cache
def _bandwidth():
    @numba.njit(parallel=True)
    def triad(a, b, c):
        for i in numba.prange(len(a)):
            a[i] = b[i] + 2 * c[i]

    arrays = np.ones((3, 30_000_000))
    return arrays.nbytes / best_time(lambda: triad(*arrays))[0]


def kernel(kind, d, k, dtype, data, n=8000):
    X = gallery.points(n, d, kind="normal")
    X, V = (X / inputs.half_median_distance(X)).astype(dtype), _rng.standard_normal((n, k), dtype)
    K = mfree.Kernel(X, kind=kind)
    peers.keops_product(kind, X[:9])(V[:9])  # compiles
    row = _race(lambda: K @ V, {"PyTorch": lambda: peers.tiled_torch(kind, X, V)})
    row.race(
        "KeOps",
        lambda: peers.keops_product(kind, X)(V),
        lambda y: np.allclose(y, K @ V, atol=0.05),
        warm=False,
    )
    row.note += f"{n * n * (d + 2 * k) / row.seconds / _gemm_rate(dtype):.0%} of GEMM"
    return row


def sparse(name, k, adjoint, data):
    S = inputs.matrix(data, name)
    A, S = (mfree.asoperator(S).H, S.T) if adjoint else (mfree.asoperator(S), S)
    X = _rng.standard_normal((S.shape[1], k) if k > 1 else S.shape[1])
    row = _race(lambda: A @ X, {"SciPy": lambda: S @ X, "MKL": lambda: peers.mkl_product()(S, X)})
    if name in inputs.GENERATED:  # the others stay in cache
        least = S.data.nbytes + S.indices.nbytes + S.indptr.nbytes + 8 * k * sum(S.shape)
        row.note += f"{least / row.seconds / _bandwidth():.0%} of bandwidth"
    return row


@numba.njit
def _smooth(v, passes):
    for _ in range(passes):
        out, state = np.empty_like(v), 0.0
        for i in range(len(v)):
            out[i] = state = 0.5 * state + v[i]
        v = out
    return v


def jitted(n, passes, order, data):
    X = np.array(_rng.standard_normal((n, 64)), order=order)
    A = mfree.asoperator(_smooth, shape=(n, n), args=(passes,))

    def by_columns():
        out = np.empty_like(X)
        for j in range(64):
            out[:, j] = _smooth(np.ascontiguousarray(X[:, j]), passes)
        return out

    return _race(lambda: A @ X, {"loop": by_columns})


def toeplitz(n, k, data):
    import pylops

    c, r, X = _rng.standard_normal(n), _rng.standard_normal(n), _rng.standard_normal((n, k))
    T, band = mfree.Toeplitz(c, r), np.concatenate([r[:0:-1], c])
    others = {
        "SciPy": lambda: scipy.linalg.matmul_toeplitz((c, r), X, workers=-1),
        "SciPy FFT": lambda: scipy.signal.fftconvolve(band[:, None], X, "valid", axes=0),
    }
    if k == 1:
        theirs = pylops.signalprocessing.Convolve1D(n, band, offset=n - 1, method="fft")
        others["PyLops"] = lambda: (theirs @ X[:, 0]).ravel()[:n]
    return _race(lambda: T @ X, others)


def convolution(dims, size, data):
    import pylops

    psf, image = _rng.standard_normal((size,) * len(dims)), _rng.standard_normal(dims)
    C = mfree.Convolution(psf, dims, mode="constant")
    theirs = pylops.signalprocessing.ConvolveND(
        dims, psf, (size // 2,) * len(dims), tuple(range(len(dims)))
    )

    def by_fft():
        with scipy.fft.set_workers(-1):
            return scipy.signal.fftconvolve(image, psf, "same")

    others = {"SciPy FFT": by_fft, "PyLops": lambda: theirs @ image}
    if psf.size < 400:
        others["SciPy"] = lambda: scipy.ndimage.convolve(image, psf, mode="constant")
    return _race(lambda: C @ image, others)


def kronecker(n, is_sparse, data):
    import pylops

    A, B = (gallery.laplacian(n) if is_sparse else _rng.standard_normal((n, n)) for _ in range(2))
    K, x = mfree.Kronecker(A, B), _rng.standard_normal(n * n)
    theirs = pylops.Kronecker(pylops.MatrixMult(A), pylops.MatrixMult(B))
    others = {"PyLops": lambda: theirs @ x}
    if is_sparse:
        whole = scipy.sparse.kron(A, B, format="csr")
        others["SciPy"] = lambda: whole @ x
    return _race(lambda: K @ x, others)


def _small_pairs():
    M, L, d = _rng.standard_normal((100, 100)), gallery.laplacian(100), _rng.standard_normal(100)
    X, U, F, psf = gallery.points(100), M[:, :5].copy(), M[:10, :10].copy(), M[:3, :3].copy()

    def wrap(function):
        return LinearOperator((100, 100), function, dtype=float)

    def filtered(v):
        return scipy.ndimage.convolve(v.reshape(10, 10), psf).ravel()

    return {
        "dense": (mfree.asoperator(M), aslinearoperator(M)),
        "sparse": (mfree.asoperator(L), aslinearoperator(L)),
        "callable": (mfree.asoperator(M.dot, shape=M.shape), wrap(M.dot)),
        "Diagonal": (mfree.Diagonal(d), wrap(lambda v: d * v)),
        "LowRank": (mfree.LowRank(U), wrap(lambda v: U @ (U.T @ v))),
        "Kernel": (mfree.Kernel(X), wrap(lambda v: np.exp(cdist(X, X, "sqeuclidean") / -2) @ v)),
        "Toeplitz": (mfree.Toeplitz(d), wrap(partial(scipy.linalg.matmul_toeplitz, d))),
        "Convolution": (mfree.Convolution(psf, (10, 10)), wrap(filtered)),
        "Kronecker": (mfree.Kronecker(F, F), wrap(lambda v: (F @ v.reshape(10, 10) @ F.T).ravel())),
        "Centered": (mfree.Centered(L), wrap(lambda v: (y := L @ v) - y.mean())),
        "sum": (
            mfree.asoperator(M) + 2 * mfree.asoperator(L),
            aslinearoperator(M) + 2 * aslinearoperator(L),
        ),
    }


def small(name, data):
    (ours, theirs), x = _small_pairs()[name], _rng.standard_normal(100)
    return _race(lambda: ours @ x, {"LinearOperator": lambda: theirs @ x})


_SHAPES = [(2, 1), (3, 64), (9, 8), (32, 1), (100, 4), (100, 64)]
_KERNELS = [("gaussian", d, k, dtype) for dtype in ("float64", "float32") for d, k in _SHAPES] + [
    (kind, *_SHAPES[(i + 2 * j) % 6], ("float64", "float32")[(i + j) % 2])
    for i, kind in enumerate(["matern12", "matern32", "matern52"])
    for j in range(3)
]
_MATRICES = [
    "classic3",
    "email-Enron",
    "pbmc_facs",
    "wiki-Vote",
    "bcsstk16",
    "bcsstk18",
    "s3rmt3m3",
]
_SMALL = "dense sparse callable Diagonal LowRank Kernel Toeplitz Convolution Kronecker Centered sum"

SUITES = {
    "kernel": (
        [
            Case(f"{kind}, d = {d}, k = {k}, {t}", partial(kernel, kind, d, k, t))
            for kind, d, k, t in _KERNELS
        ],
        {"Ratio": ["PyTorch", "KeOps"]},
    ),
    "sparse": (
        [
            Case(
                f"{name}{'ᴴ' * adjoint}, k = {k}",
                partial(sparse, name, k, adjoint),
                name in _MATRICES,
            )
            for name in [*_MATRICES, "Laplacian 1000²", "power-law graph"]
            for k, adjoint in [(1, False), (1, True), (4, False), (20, True), (128, False)]
        ],
        {"To SciPy": ["SciPy"], "To MKL": ["MKL"]},
    ),
    "jitted": (
        [
            Case(f"n = {n:,}, {passes} passes, {order} order", partial(jitted, n, passes, order))
            for n, passes in [(2000, 20), (100_000, 1), (100_000, 20)]
            for order in "CF"
        ],
        {"Ratio": ["loop"]},
    ),
    "structured": (
        [
            *(
                Case(f"Toeplitz, n = {n:,}, k = {k}", partial(toeplitz, n, k))
                for n, k in [(3000, 1), (500_000, 1), (20_000, 16)]
            ),
            *(
                Case(
                    f"Convolution, {' × '.join(map(str, dims))}, filter {size}",
                    partial(convolution, dims, size),
                )
                for dims, size in [
                    ((256, 256), 3),
                    ((1000, 1000), 9),
                    ((1000, 1000), 51),
                    ((100,) * 3, 5),
                ]
            ),
            *(
                Case(f"Kronecker, {'sparse' if s else 'dense'} {n} ⊗ {n}", partial(kronecker, n, s))
                for n, s in [(60, False), (700, False), (700, True)]
            ),
        ],
        {"Ratio": ["SciPy", "SciPy FFT", "PyLops"]},
    ),
    "small": (
        [Case(name, partial(small, name)) for name in _SMALL.split()],
        {"Ratio": ["LinearOperator"]},
    ),
}
