"""Problems that each back end must solve, by the routes of `eigh`, `svd` and the estimators."""

import numpy as np
import scipy.linalg
import scipy.sparse

import mfree
from mfree import gallery

# The outliers make each search short. The order makes forming the matrix cost more than that.
N = 700
_DIAGONAL = np.concatenate([[1, 2, 2], np.linspace(6, 14, N - 6), [20, 24, 28]])
_LINKS = scipy.sparse.eye_array(N, k=3) * 0.1
HERMITIAN = (scipy.sparse.diags_array(_DIAGONAL) + _LINKS + _LINKS.T).tocsr()
TALL = scipy.sparse.vstack([HERMITIAN, 1j * _LINKS.tocsr()[:50]]).tocsr()
MASS = (scipy.sparse.eye_array(N) + _LINKS + _LINKS.T).tocsr()
GRAPH = gallery.graph_laplacian(gallery.power_law_graph(300))

# The function, its matrix, k, its options, and where the wanted values lie among the ascending.
SPECTRAL_CASES = {
    "eigh largest": (mfree.eigh, HERMITIAN, 3, {}, slice(-3, None)),
    "eigh smallest": (mfree.eigh, HERMITIAN, 3, {"which": "smallest"}, slice(3)),
    "eigh near": (mfree.eigh, HERMITIAN, 1, {"near": 21}, slice(-3, -2)),
    "eigh with B": (mfree.eigh, HERMITIAN, 1, {"B": MASS}, slice(-1, None)),
    "eigh null space": (
        mfree.eigh,
        GRAPH,
        2,
        {"which": "smallest", "nullspace": np.ones(300)},
        slice(1, 3),
    ),
    "eigh all": (mfree.eigh, HERMITIAN[:20, :20], None, {}, slice(None)),
    "svd largest": (mfree.svd, TALL, 3, {"route": "dilation"}, slice(-3, None)),
    "svd smallest": (mfree.svd, TALL.T.tocsr(), 1, {"which": "smallest"}, slice(1)),
    "svd cutoff": (mfree.svd, TALL, None, {"cutoff": 0.6}, slice(-3, None)),
    "svd full": (mfree.svd, TALL[:9, :5], None, {"form": "full"}, slice(None)),
}


def check_spectral_case(case, operator, vector, values_of, rows_of):
    """`operator` and `vector` put an input on the back end; the last two fetch a result."""
    function, matrix, k, options, wanted = SPECTRAL_CASES[case]
    movers = {"B": operator, "nullspace": vector}
    moved = {name: movers.get(name, lambda v: v)(value) for name, value in options.items()}
    result, mass = function(operator(matrix), k, **moved), options.get("B")
    if function is mfree.eigh:
        values, V = values_of(result.w), rows_of(result.V)
        dense_mass = None if mass is None else mass.toarray()
        truth = scipy.linalg.eigvalsh(matrix.toarray(), dense_mass)[wanted]
        misfits = matrix @ V - (V if mass is None else mass @ V) * values
    else:
        values, U, V = values_of(result.s), rows_of(result.U), rows_of(result.Vh.T).conj()
        truth = scipy.linalg.svdvals(matrix.toarray())[::-1][wanted][::-1]
        misfits = matrix @ V - U[:, : len(values)] * values
    assert (abs(values - truth) <= result.value_bounds + 1e-13).all()
    assert np.linalg.norm(V, axis=0).min() > 0.5
    assert (np.linalg.norm(misfits, axis=0) <= 3e-8 * values).all()
    assert ("LAPACK" in result.method) == (matrix.shape[0] < 100) or matrix is GRAPH


def check_matrix_functions(operator, vector, rows_of):
    A, (values, V) = operator(HERMITIAN), np.linalg.eigh(HERMITIAN.toarray())
    b = np.cos(np.arange(N))
    x = rows_of(mfree.funm_multiply(A, "sqrt", vector(b), rtol=1e-10).x)
    assert np.linalg.norm(x - V @ (values**0.5 * (b @ V))) <= 1e-10 * np.linalg.norm(x)

    # A budget below the order rules out the exact routes. Twice the interval allows for its misses.
    trace = mfree.trace(A, "inv", shift=[1, 2], budget=400)
    assert (abs(trace.value - [(1 / (values + s)).sum() for s in (1, 2)]) <= 2 * trace.error).all()
    diagonal = mfree.diagonal(A, "log", budget=400)
    errors, widths = rows_of(diagonal.value) - V**2 @ np.log(values), rows_of(diagonal.error)
    assert np.mean(abs(errors) <= widths) > 0.9
    assert np.median(widths) < 0.1
    assert "each ±" in repr(diagonal)
    logdet = mfree.logdet(operator(GRAPH), nullspace=vector(np.ones(300)))
    truth = np.log(np.linalg.eigvalsh(GRAPH.toarray())[1:]).sum()
    assert abs(logdet.value - truth) <= max(2 * logdet.error, 1e-9)
