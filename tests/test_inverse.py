import numpy as np
import pytest
import scipy.sparse
from helpers import (
    FORMS,
    assert_close,
    draw,
    kernel_matrix,
    residuals,
)

import mfree
from mfree import gallery


@pytest.mark.parametrize("wrap", FORMS)
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_inverse(wrap, dtype, rng):
    matrix = gallery.with_eigenvalues(np.linspace(-3.1, 20, 60), dtype=dtype)
    inverse, b = mfree.Inverse(wrap(matrix), shift=1), draw(rng, (60, 2), dtype)
    assert (inverse.dtype, inverse.hermitian) == (dtype, True)
    assert residuals(matrix + np.eye(60), inverse @ b, b).max() < 1.1 * np.sqrt(np.finfo(dtype).eps)


def test_inverse_of_a_general_sparse_matrix(rng):
    matrix = gallery.laplacian((9, 9)) + 1j * scipy.sparse.eye_array(81, k=3)
    inverse = mfree.Inverse(matrix)
    assert_close(inverse.toarray(), np.linalg.inv(matrix.toarray()))
    assert_close(inverse.H.toarray(), np.linalg.inv(matrix.toarray()).conj().T)
    with pytest.raises(ValueError, match="needs a Hermitian A"):
        mfree.Inverse(matrix.toarray())


def test_inverse_of_sums_with_complex_and_transposed_terms():
    L, identity = mfree.asoperator(gallery.laplacian(30)), mfree.Identity(30)
    skew = mfree.asoperator(scipy.sparse.eye_array(30, k=1) * (1 + 2j))
    ramp = mfree.Diagonal(1j * np.arange(1, 31))
    for A in (
        L + 1j * identity,
        L + ramp,
        ramp,
        1j * L + identity,
        skew.T + L,
        (skew + 3 * identity).H,
    ):
        assert_close(mfree.Inverse(A).toarray(), np.linalg.inv(A.toarray()), 1e4)


def test_inverse_keeps_its_set_up(rng, monkeypatch):
    X, b = gallery.points(1000), draw(rng, 1000)
    inverse = mfree.Inverse(mfree.Kernel(X, lengthscale=0.2), shift=1e-2)
    inverse @ b
    monkeypatch.delattr("mfree.solvers.repeated.make_plan")
    matrix = kernel_matrix(X, lengthscale=0.2) + 1e-2 * np.eye(1000)
    assert residuals(matrix, inverse @ b, b) < 1.5e-8
