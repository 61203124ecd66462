"""Independent truths and small builders that several test files share."""

import numpy as np
import scipy.sparse
from scipy.spatial.distance import cdist

import mfree
from mfree import gallery

DTYPES = [np.float32, np.float64, np.complex64, np.complex128]
SKETCHES = ["gaussian", "uniform", "importance", "pivoted"]

RADIAL = {
    "gaussian": lambda r: np.exp(-(r**2) / 2),
    "matern12": lambda r: np.exp(-r),
    "matern32": lambda r: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r),
    "matern52": lambda r: (1 + 5**0.5 * r + 5 * r**2 / 3) * np.exp(-(5**0.5) * r),
}


def cauchy(r):
    """A radial function that mfree does not have built in."""
    return 1 / (1 + r**2)


def draw(rng, shape, dtype=np.float64):
    values = rng.standard_normal(shape)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * rng.standard_normal(shape)
    return values.astype(dtype)


def kernel_matrix(X, Y=None, kind="gaussian", lengthscale=1.0, variance=1.0):
    X = np.asarray(X, float).reshape(len(X), -1)
    Y = X if Y is None else np.asarray(Y, float).reshape(len(Y), -1)
    weights = np.broadcast_to(np.asarray(lengthscale, float) ** -2, X.shape[1])
    return variance * RADIAL.get(kind, kind)(cdist(X, Y, w=weights))


def path_laplacian(n):
    return gallery.graph_laplacian(scipy.sparse.eye_array(n, k=1) + scipy.sparse.eye_array(n, k=-1))


def dilated(matrix):
    m, n = matrix.shape
    return np.block([[np.zeros((m, m)), matrix], [matrix.conj().T, np.zeros((n, n))]])


def hidden(matrix, **options):
    """The matrix behind callables, so that no shortcut for known entries applies."""
    return mfree.asoperator(
        lambda v: matrix @ v,
        shape=matrix.shape,
        rmatvec=lambda u: matrix.conj().T @ u,
        like=np.empty(0, matrix.dtype),
        **options,
    )


def hidden_with_matmat(matrix):
    return hidden(matrix, matmat=matrix.dot)


# A matrix as a dense array, as a sparse one, and known only by its products.
FORMS = [np.asarray, scipy.sparse.csr_array, hidden]


def relative_error(actual, expected):
    scale = np.abs(expected).max() or 1.0
    return np.linalg.norm((actual - expected) / scale) / (np.linalg.norm(expected / scale) or 1.0)


def residuals(matrix, x, b):
    return np.linalg.norm(b - matrix @ x, axis=0) / np.linalg.norm(b, axis=0)


def assert_close(actual, expected, eps_multiple=200):
    assert actual.shape == expected.shape
    assert relative_error(actual, expected) <= eps_multiple * np.finfo(actual.dtype).eps


def assert_orthonormal(vectors, eps_multiple=200):
    gram = vectors.conj().T @ vectors
    assert np.abs(gram - np.eye(len(gram))).max() <= eps_multiple * np.finfo(vectors.dtype).eps
