"""Every operator, in every dtype, against its dense form."""

import pickle
from functools import partial, reduce

import numpy as np
import pytest
import scipy.linalg
import scipy.ndimage
import scipy.sparse
from helpers import DTYPES, RADIAL, assert_close, cauchy, dilated, draw, kernel_matrix
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.linalg import LinearOperator, aslinearoperator

import mfree
from mfree import asoperator


def dense(rng, dtype, shape=(23, 17)):
    matrix = draw(rng, shape, dtype)
    return asoperator(matrix), matrix


def sparse(rng, dtype, shape=(23, 17)):
    matrix = draw(rng, shape, dtype) * (rng.random(shape) < 0.3)
    return asoperator(scipy.sparse.csr_array(matrix)), matrix


def function(rng, dtype, shape=(23, 17)):
    matrix = draw(rng, shape, dtype)
    forward, backward = partial(np.matmul, matrix), partial(np.matmul, matrix.conj().T)
    return asoperator(forward, shape=shape, dtype=dtype, rmatvec=backward), matrix


def linear_operator(rng, dtype):
    matrix = draw(rng, (9, 14), dtype)
    return asoperator(aslinearoperator(matrix)), matrix


def kernel(rng, dtype, kind="gaussian", rows=None, n=29):
    real = np.finfo(dtype).dtype
    X, Y = draw(rng, (n, 5), real), rows and draw(rng, (rows, 5), real)
    options = {"kind": kind, "lengthscale": [1, 2, 3, 2, 1], "variance": 1.5}
    factor = 1j if np.dtype(dtype).kind == "c" else 1
    return factor * mfree.Kernel(X, Y, **options), factor * kernel_matrix(X, Y, **options)


def toeplitz(rng, dtype, m=13, n=20):
    column, row = draw(rng, m, dtype), draw(rng, n, dtype)
    return mfree.Toeplitz(column, row), scipy.linalg.toeplitz(column, row)


def hermitian_toeplitz(rng, dtype):
    column = draw(rng, 15, dtype) * (np.arange(15) < 4)
    column[0] = 2
    return mfree.Toeplitz(column), scipy.linalg.toeplitz(column)


def circulant(rng, dtype, n=16):
    column = draw(rng, n, dtype)
    return mfree.Circulant(column), scipy.linalg.circulant(column)


def convolution(rng, dtype, mode="reflect", size=(3, 4), dims=(6, 7)):
    psf = draw(rng, size, dtype)
    units = np.eye(np.prod(dims)).reshape(-1, *dims)
    columns = [scipy.ndimage.convolve(unit, psf, mode=mode).ravel() for unit in units]
    return mfree.Convolution(psf, dims, mode=mode), np.transpose(columns)


def diagonal(rng, dtype, n=17):
    entries = draw(rng, n, dtype)
    return mfree.Diagonal(entries), np.diag(entries)


def low_rank(rng, dtype, n=17, symmetric=False):
    U, V = draw(rng, (n, 3), dtype), draw(rng, (n, 3), dtype)
    if symmetric:
        return mfree.LowRank(U), U @ U.conj().T
    return mfree.LowRank(U, V), U @ V.conj().T


def combined(build, *parts):
    """A case that does the same to operators and to their matrices."""

    def case(rng, dtype):
        operators, matrices = zip(*(part(rng, dtype) for part in parts), strict=True)
        on_operators, on_matrices = build if isinstance(build, tuple) else (build, build)
        return on_operators(*operators), on_matrices(*matrices)

    return case


def adjoint(A):
    return A.H if isinstance(A, mfree.Operator) else A.conj().T


square = partial(dense, shape=(17, 17))
kron = mfree.Kronecker, lambda *matrices: reduce(np.kron, matrices)
CASES = {
    "dense": dense,
    "sparse": sparse,
    "square sparse": partial(sparse, shape=(17, 17)),
    "callable": function,
    "LinearOperator": linear_operator,
    **{kind: partial(kernel, kind=kind) for kind in RADIAL},
    "rectangular kernel": partial(kernel, rows=11),
    "own kernel": partial(kernel, kind=cauchy),
    "Toeplitz": toeplitz,
    "Hermitian Toeplitz": hermitian_toeplitz,
    "Circulant": circulant,
    "prime Circulant": partial(circulant, n=17),
    **{mode: partial(convolution, mode=mode) for mode in ("reflect", "constant", "wrap")},
    **{
        f"{mode} by FFT": partial(convolution, mode=mode, size=(601,), dims=(400,))
        for mode in ("reflect", "constant", "wrap")
    },
    "3-D convolution": partial(convolution, size=(2, 3, 5), dims=(4, 5, 3)),
    "Diagonal": diagonal,
    "LowRank": low_rank,
    "semidefinite LowRank": partial(low_rank, symmetric=True),
    "Kronecker": combined(kron, partial(dense, shape=(3, 4)), partial(sparse, shape=(5, 2))),
    "square Kronecker": combined(
        kron, partial(diagonal, n=2), partial(circulant, n=3), partial(function, shape=(4, 4))
    ),
    "Gram": combined((mfree.Gram, lambda M: M.conj().T @ M), sparse),
    "Dilation": combined((mfree.Dilation, dilated), function),
    "Centered": combined((mfree.Centered, lambda M: M - M.mean(0)), sparse),
    "Centered rows": combined(
        (partial(mfree.Centered, axis=1), lambda M: M - M.mean(1, keepdims=True)), dense
    ),
    "sum": combined(lambda A, B, C: A - 2 * B + C, square, diagonal, low_rank),
    "shifted": combined(
        (lambda A: 3 * (A + 0.5 * mfree.Identity(17)), lambda M: 3 * M + 1.5 * np.eye(17)), square
    ),
    "product": combined(lambda A, B: A @ adjoint(B), dense, sparse),
    "scaled both sides": combined(lambda D, A: D @ A @ adjoint(D), diagonal, square),
    "transpose": combined(lambda A: A.T, square),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", CASES)
def test_operator_agrees_with_its_matrix(name, dtype, rng):
    A, matrix = CASES[name](rng, dtype)
    m, n = matrix.shape
    assert isinstance(A, LinearOperator)
    assert (A.shape, A.dtype) == ((m, n), dtype)
    for columns in [(), (1,), (5,)]:
        x, y = draw(rng, (n, *columns), dtype), draw(rng, (m, *columns), dtype)
        assert (A @ x).dtype == dtype
        assert_close(A @ x, matrix @ x)
        assert_close(A @ np.asfortranarray(x), matrix @ x)
        assert_close(A.H @ y, matrix.conj().T @ y)
        assert_close(A.T @ y, matrix.T @ y)
    complex_x = draw(rng, (n, 2), np.promote_types(dtype, np.complex64))
    assert_close(A @ complex_x, matrix @ complex_x)
    assert_close(y.T @ A, y.T @ matrix)
    assert_close(A.diagonal(), matrix.diagonal())
    assert_close(A.columns([n - 1, 0, 2, 2]), matrix[:, [n - 1, 0, 2, 2]])
    assert_close(A.toarray(), matrix)
    assert np.array_equal(pickle.loads(pickle.dumps(A)) @ x, A @ x)
    assert A.cost(8) >= A.cost(1) > 0
    if (squares := A.known_column_squares()) is not None:
        assert np.allclose(squares[:, 0], np.linalg.norm(matrix, axis=0) ** 2, rtol=1e-4)
    if A.hermitian:
        assert np.allclose(matrix, matrix.conj().T, atol=1e-5)
    if A.semidefinite:
        assert np.linalg.eigvalsh(matrix)[0] > -1e-4


@pytest.mark.parametrize("name", ["dense", "sparse", "gaussian", "Toeplitz", "reflect", "Diagonal"])
def test_float32_entries_multiply_float64_vectors_in_float64(name, rng):
    A, matrix = CASES[name](rng, np.float32)
    x = draw(rng, A.shape[1])
    assert (A @ x).dtype == np.float64
    assert_close(A @ x, matrix.astype(float) @ x)


LEAVES = [
    lambda rng, dtype, n: dense(rng, dtype, (n, n)),
    lambda rng, dtype, n: sparse(rng, dtype, (n, n)),
    lambda rng, dtype, n: function(rng, dtype, (n, n)),
    lambda rng, dtype, n: kernel(rng, dtype, n=n),
    lambda rng, dtype, n: toeplitz(rng, dtype, n, n),
    lambda rng, dtype, n: (mfree.Identity(n), np.eye(n)),
    circulant,
    diagonal,
    low_rank,
]
UNARY = [lambda A: A.T, adjoint, lambda A: -A / 2, lambda A: (1 - 2j) * A, lambda A: adjoint(A) @ A]
BINARY = [lambda A, B: A + B, lambda A, B: A - B, lambda A, B: A @ B]
expressions = st.recursive(
    st.tuples(st.sampled_from(LEAVES), st.sampled_from([np.float64, np.complex128])),
    lambda inner: (
        st.tuples(st.sampled_from(UNARY), inner) | st.tuples(st.sampled_from(BINARY), inner, inner)
    ),
    max_leaves=5,
)


def evaluate(expression, rng, n):
    head, *rest = expression
    if head in LEAVES:
        return head(rng, rest[0], n)
    operators, matrices = zip(*(evaluate(part, rng, n) for part in rest), strict=True)
    return head(*operators), head(*matrices)


@settings(max_examples=300)
@given(
    expressions, st.integers(1, 9), st.integers(0, 4), st.sampled_from([1, 2, -1]), st.booleans()
)
def test_algebra_on_any_shape_and_stride(expression, n, columns, step, transposed):
    rng = np.random.default_rng(n)
    A, matrix = evaluate(expression, rng, n)
    x = draw(rng, (2 * columns, 2 * n)).T if transposed else draw(rng, (2 * n, 2 * columns))
    x = x[::step, ::step][:n, :columns]
    x.flags.writeable = False
    close = partial(np.testing.assert_allclose, atol=1e-11 * (1 + np.abs(matrix).max()), rtol=0)
    close(A @ x, matrix @ x)
    close(A.H @ x, matrix.conj().T @ x)
    close(A.diagonal(), matrix.diagonal())
    close(A.toarray(), matrix)
    if A.hermitian:
        close(matrix, matrix.conj().T)


@settings(max_examples=100)
@given(
    st.lists(st.tuples(st.integers(1, 7), st.integers(1, 9)), min_size=1, max_size=3),
    st.sampled_from(["reflect", "constant", "wrap"]),
)
def test_convolution_of_any_shape(axes, mode):
    dims, size = zip(*axes, strict=True)
    # SciPy's own reflection goes wrong once a filter is several times as long as the image.
    size = tuple(min(length, 3 * n) for length, n in zip(size, dims, strict=True))
    A, matrix = convolution(np.random.default_rng(0), np.float64, mode, size, dims)
    assert_close(A.toarray(), matrix)
    assert_close(A.H.toarray(), matrix.T)


def test_large_convolution_takes_and_gives_images(rng):
    image = draw(rng, (150, 170))
    for sigma in (0.5, 6):  # a stencil, and an FFT
        blur = mfree.gallery.blur(image.shape, sigma)
        assert blur.hermitian
        assert_close(blur @ image, scipy.ndimage.gaussian_filter(image, sigma))
        assert (blur @ np.stack([image, image], axis=-1)).shape == (150, 170, 2)


def test_algebra_keeps_what_is_known(rng):
    K, A = mfree.Kernel(draw(rng, (30, 2), np.float32)), sparse(rng, np.float64, (40, 30))[0]
    shifted = 2 * (K + 0.1 * mfree.Identity(30))
    assert shifted.dtype == np.float32
    assert shifted.semidefinite
    assert shifted.split_shift()[1] == pytest.approx(0.2)
    assert (A.H @ A).semidefinite
    assert (A @ K @ A.H).semidefinite
    assert ((2 * A).H @ (2 * A)).semidefinite
    assert (-K).hermitian
    assert not (-K).semidefinite
    assert not (1j * K).hermitian


def test_algebra_with_other_matrices(rng):
    A, matrix = square(rng, np.float64)
    other = scipy.sparse.eye_array(17) * 2
    mixed = other @ A + matrix - A @ aslinearoperator(matrix)
    assert_close(mixed.toarray(), 3 * matrix - matrix @ matrix)
    assert_close(sum([A, A**2, np.float32(2) * A]).toarray(), 3 * matrix + matrix @ matrix)
    with pytest.raises(ValueError, match="cannot be added"):
        A + mfree.Identity(3)
    with pytest.raises(ValueError, match="cannot be multiplied"):
        A @ mfree.Identity(3)
    with pytest.raises(TypeError, match="Identity"):
        A + 1.0
    with pytest.raises(ValueError, match=r"x has shape \(3,\)"):
        A @ np.ones(3)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
def test_centring_survives_huge_means(form, rng):
    data = 1e8 + draw(rng, (200, 12))
    expected = np.linalg.svd(data - data.mean(0), compute_uv=False)[:3]
    assert np.allclose(mfree.svd(mfree.Centered(form(data)), 3).s, expected, rtol=1e-6, atol=0)
