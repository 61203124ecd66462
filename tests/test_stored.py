"""Operators made from dense and sparse arrays."""

import io

import numpy as np
import pandas as pd
import pytest
import scipy.io
import scipy.sparse
from helpers import DTYPES, assert_close, draw

import mfree
from mfree import asoperator, gallery


@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("form", ["csr", "csc", "coo", "bsr", "dia", "dok", "lil"])
def test_every_sparse_format(form, kind, rng):
    matrix = rng.integers(-3, 4, (12, 8)) * (rng.random((12, 8)) < 0.4)
    A = asoperator(getattr(scipy.sparse, f"{form}_{kind}")(matrix))
    assert A.dtype == np.float64
    assert np.array_equal(A @ np.eye(8), matrix)
    assert np.array_equal(A.H @ np.eye(12), matrix.T)


@pytest.mark.parametrize("dtype", DTYPES)
def test_uneven_rows_at_every_panel_width(dtype, rng):
    matrix = gallery.power_law_graph(35_000, degree=5)[:34_000].astype(dtype)
    matrix.data = draw(rng, matrix.nnz, dtype)
    A = asoperator(matrix)
    for columns in (1, 2, 3, 5, 8, 17, 21, 33, 43, 70):
        x = draw(rng, (35_000, columns), dtype)
        y = np.asfortranarray(draw(rng, (34_000, columns), dtype))
        assert_close(A @ x, matrix @ x)
        assert_close(A.H @ y, matrix.conj().T @ y)


@pytest.mark.parametrize("rows", [1027, 2999, 33_001])
@pytest.mark.parametrize(("stored", "dtype"), ["dd", "df", "ff"])
def test_slicing_changes_no_bits_and_spreads_no_nan(rows, stored, dtype, rng):
    lengths = np.where(
        rng.random(rows) < 0.02, 150 + np.arange(rows) % 90, rng.integers(40, size=rows)
    )
    entries = draw(rng, lengths.sum(), np.dtype(stored)), rng.integers(rows, size=lengths.sum())
    matrix = scipy.sparse.csr_array((*entries, np.append(0, lengths.cumsum())), (rows, rows))
    A, x = asoperator(matrix), draw(rng, (rows, 1), np.dtype(dtype))
    first, out = A.times(x), np.empty_like(x)
    assert_close(first, (matrix.astype(float) @ x).astype(dtype))
    forms = {A.apply_and_dot(x, out)[0] for _ in range(10)}
    assert A._rows._slices[5].size
    assert len(forms) == 1
    assert np.array_equal(out, first)
    x[0] = np.nan
    assert np.array_equal(np.isnan(A.times(x)), np.isnan(matrix @ x))


@pytest.mark.parametrize("form", ["csr", "csc"])
def test_a_sparse_matrix_is_known_to_be_hermitian_only_if_it_is(form, rng):
    for _ in range(300):
        half = draw(rng, (5, 5), complex) * (rng.random((5, 5)) < 0.3)
        matrix = half + half.conj().T
        matrix[tuple(rng.integers(5, size=2))] *= rng.choice([1, 0, 1j, 1 + 1e-15])
        A = asoperator(scipy.sparse.coo_array(matrix).asformat(form))
        assert A.is_surely_hermitian() == np.array_equal(matrix, matrix.conj().T)
        assert np.allclose(A.H @ np.eye(5), matrix.conj().T, 0, 1e-14)
        assert np.allclose(A @ np.eye(5), matrix, 0, 1e-14)


def test_values_are_narrowed_only_where_that_is_exact(rng):
    matrix, x = gallery.laplacian((500, 500)), draw(rng, 250_000)
    assert_close(asoperator(matrix) @ x, matrix @ x, 4)
    matrix.data[12345] = 0.1
    assert_close(asoperator(matrix) @ x, matrix @ x, 4)


def test_untidy_csr_is_read_but_not_changed():
    data = np.array([1.0, 9, 2, 9, 3, 9, 0, 9, 5, 9])[::2]
    indices, indptr = np.array([2, 0, 2, 1, 0], np.int64), np.array([0, 3, 3, 5], np.int64)
    matrix = scipy.sparse.csr_array((3, 3))
    matrix.data, matrix.indices, matrix.indptr = data, indices, indptr
    for array in (data, indices, indptr):
        array.flags.writeable = False
    A, expected = asoperator(matrix), np.array([[2.0, 0, 4], [0, 0, 0], [5, 0, 0]])
    assert np.array_equal(A @ np.eye(3), expected)
    assert np.array_equal(A.toarray(), expected)
    assert np.array_equal(mfree.Gram(A).diagonal(), [29, 0, 16])
    assert_close(mfree.Centered(A).toarray(), expected - expected.mean(0))
    assert np.array_equal(asoperator(matrix, dtype=np.float32).toarray(), expected)
    assert matrix.indices.tolist() == [2, 0, 2, 1, 0]


@pytest.mark.parametrize("form", ["csr", "csc", "coo"])
@pytest.mark.parametrize("index", [-1, 3, 10**9])
def test_index_out_of_range(form, index):
    matrix = scipy.sparse.eye_array(3, format=form)
    (matrix.col if form == "coo" else matrix.indices)[1] = index
    with pytest.raises(ValueError, match="not a valid sparse matrix"):
        asoperator(matrix)


@pytest.mark.parametrize("symmetry", ["general", "symmetric", "skew-symmetric", "hermitian"])
@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.coo_array])
@pytest.mark.filterwarnings("ignore:The default value for `spmatrix`")  # from SciPy 1.18 on
def test_what_mmread_returns(symmetry, form, rng):
    M = rng.integers(-5, 5, (4, 4))
    matrix = {
        "general": M,
        "symmetric": M + M.T,
        "skew-symmetric": M - M.T,
        "hermitian": M + M.T + 1j * (M - M.T),
    }[symmetry]
    file = io.BytesIO()
    scipy.io.mmwrite(file, form(matrix), symmetry=symmetry)
    read = scipy.io.mmread(io.BytesIO(file.getvalue()))
    assert np.array_equal(asoperator(read).toarray(), matrix)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("coordinate pattern general\n2 3 2\n1 3\n2 1", [[0, 0, 1], [1, 0, 0]]),
        ("coordinate pattern symmetric\n2 2 2\n1 1\n2 1", [[1, 1], [1, 0]]),
        ("coordinate real symmetric\n2 2 2\n2 1 -0.5\n2 2 1e3", [[0, -0.5], [-0.5, 1e3]]),
        ("array real general\n2 2\n0.5\n1\n2\n3", [[0.5, 2], [1, 3]]),
    ],
)
@pytest.mark.filterwarnings("ignore:The default value for `spmatrix`")
def test_pattern_and_real_files(text, expected):
    read = scipy.io.mmread(io.BytesIO(f"%%MatrixMarket matrix {text}\n".encode()))
    assert np.array_equal(asoperator(read).toarray(), expected)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(700, 600), (30, 9000), (9000, 30)])
def test_dense_products_that_are_split_over_threads(dtype, shape, rng):
    matrix = draw(rng, shape, dtype)
    for A in (asoperator(matrix), asoperator(np.asfortranarray(matrix))):
        for columns, order in [(1, "C"), (9, "C"), (9, "F"), (70, "C")]:
            x, y = (np.array(draw(rng, (n, columns), dtype), order=order) for n in shape[::-1])
            assert_close(A @ x, matrix @ x)
            assert_close(A.H @ y, matrix.conj().T @ y)


def test_dense_input_as_users_hold_it():
    matrix = np.arange(12).reshape(3, 4)
    for held in (matrix, matrix.tolist(), pd.DataFrame(matrix), matrix.repeat(2, 1)[:, ::2]):
        assert np.array_equal(asoperator(held) @ [1, 0, 0, True], [3, 11, 19])
    assert asoperator(matrix > 3).dtype == np.float64


@pytest.mark.parametrize(
    ("A", "options", "message"),
    [
        ([[1, np.inf]], {}, "A contains NaN or infinity"),
        (scipy.sparse.csr_array([[np.nan]]), {}, "A contains NaN or infinity"),
        ([1, 2], {}, "2-D"),
        ([[1], [2, 3]], {}, "not a rectangular array"),
        ("matrix.mtx", {}, "must hold numbers"),
        (np.ma.masked_equal(np.eye(2), 0), {}, "masked"),
        (np.eye(2), {"shape": (2, 3)}, "but A has shape"),
        (np.eye(2), {"rmatvec": abs}, "for callables"),
        (1j * np.eye(2), {"dtype": float}, "A is complex"),
        (np.ones((2, 3)), {"hermitian": True}, "square"),
    ],
)
def test_bad_input(A, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        asoperator(A, **options)
