"""Triplets and eigenpairs from the user's own objects, judged by their true residuals."""

import contextlib
import os
import signal
import warnings
from functools import cache, partial

import numpy as np
import scipy.sparse
import scipy.sparse.linalg as sla

import mfree
from mfree import gallery
from perf import inputs
from perf.harness import Case, Row, best_time

_RTOL = 1.5e-8  # mfree's default
_TOLERANCES = (1e-6, 1e-8, 1e-10, 1e-12, 1e-14)


def _svd_residual(A, U, s, Vh):
    V = Vh.conj().T
    misfits = np.vstack([A @ V - U * s, A.H @ U - V * s])
    return np.linalg.norm(misfits, axis=0) / 2**0.5


def _judge(A, ours, rtol=_RTOL):
    """An answer must have our values, and residuals within twice the goal that ours meets."""
    A, values = sla.aslinearoperator(A), np.sort(ours.s if isinstance(ours, mfree.SVD) else ours.w)
    floor = 2.3e-13 * mfree.svd(A, 1, rtol=0.1).s[0]

    def is_right(answer):
        if isinstance(ours, mfree.SVD):
            found, residuals = answer[1], _svd_residual(A, *answer)
        else:
            found, V = answer
            residuals = np.linalg.norm(A @ V - V * found, axis=0)
        is_same = len(found) == len(values) and np.allclose(np.sort(found), values, 4 * rtol, floor)
        return is_same and (residuals <= 2 * np.maximum(rtol * np.abs(found), floor)).all()

    assert is_right(tuple(ours))
    return is_right


def _loosest(call, is_right, limit):
    """The index of a peer's loosest tolerance that gives the right answer; negative if one call
    outlasts the limit. It is found in a child process, as compiled peers cannot be interrupted.
    """
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    warnings.simplefilter("ignore")
    for index, tolerance in enumerate(_TOLERANCES):
        signal.setitimer(signal.ITIMER_REAL, limit)
        with contextlib.suppress(Exception):
            answer = call(tolerance)
            signal.setitimer(signal.ITIMER_REAL, 0)
            if is_right(answer):
                os._exit(index)
    os._exit(len(_TOLERANCES))


def _race(row, A, peers, is_right):
    """Each peer is `call(A, tolerance)`. One that takes over four times our time is stopped."""
    import primme  # noqa: F401  (before the clock starts)

    limit = max(4 * row.seconds, 0.4)
    for name, call in peers.items():
        index = _loosest(partial(call, A), is_right, limit)
        if index < 0:
            row.peers[name] = limit
            row.stopped.append(name)
        elif index == len(_TOLERANCES):
            row.note += f"; {name} missed the accuracy"
        else:
            with warnings.catch_warnings(action="ignore"):
                row.race(name, partial(call, A, _TOLERANCES[index]), is_right, warm=False)


def _primme(function, *arguments, **options):
    import primme

    return getattr(primme, function)(*arguments, **options)


def _svd_peers(k, which="LM"):
    return {
        "ARPACK": lambda A, tol: sla.svds(A, k, tol=tol**0.5, which=which, random_state=0),
        "PROPACK": lambda A, tol: sla.svds(
            A, k, tol=tol**0.5, which=which, solver="propack", maxiter=20 * k + 300, random_state=0
        ),
        "PRIMME": lambda A, tol: _primme("svds", A, k, which=which, tol=tol, maxiter=10**6),
    }


def _ours(call):
    seconds, result = best_time(call)
    return Row(seconds, note=f"{result.products} products"), result


@cache
def _generated():
    """Counts with skewed rows and columns, as terms in documents have."""
    rng, (m, n), draws = np.random.default_rng(0), (200_000, 50_000), 11_400_000
    topics = rng.integers(40, size=m)
    rows = (m * rng.random(draws) ** 1.5).astype(np.int32)
    shifts = np.where(rng.random(draws) < 0.5, topics[rows] * (n // 40), 0)
    columns = ((n * rng.random(draws) ** 4 + shifts) % n).astype(np.int32)
    counts = scipy.sparse.csr_array((np.ones(draws), (rows, columns)), (m, n))
    assert counts.nnz > 10**7
    return counts


def _matrix(data, name):
    return _generated() if name == "generated" else inputs.matrix(data, name)


def _centred(S):
    means = S.mean(axis=0)
    transposed = S.T

    def forward(x):
        return S @ x - np.einsum("i,i...", means, x)  # NumPy's BLAS would fight the peer's

    def backward(y):
        return transposed @ y - np.multiply.outer(means, y.sum(axis=0))

    return sla.LinearOperator(S.shape, forward, backward, forward, S.dtype, backward)


def largest(name, k, is_centred, data):
    S = _matrix(data, name)
    row, result = _ours(lambda: mfree.svd(mfree.Centered(S) if is_centred else S, k))
    A = _centred(S) if is_centred else S
    _race(row, A, _svd_peers(k), _judge(A, result))
    return row


def loose(name, k, is_centred, data):
    """At the worst relative residual that `randomized_svd` reaches on its defaults."""
    from sklearn.utils.extmath import _randomized_svd

    S = _matrix(data, name)
    A = _centred(S) if is_centred else S
    # The public function refuses a LinearOperator, and otherwise only calls this one.
    seconds, answer = best_time(lambda: _randomized_svd(A, k, random_state=0), warm=False)
    rtol = (_svd_residual(sla.aslinearoperator(A), *answer) / answer[1]).max()
    row, _ = _ours(lambda: mfree.svd(mfree.Centered(S) if is_centred else S, k, rtol=rtol))
    row.peers["randomized_svd"], row.note = seconds, f"rtol {rtol:.1e}; {row.note}"
    return row


def kernel(name, kind, data, n=20_000, k=100):
    X, _, lengthscale = inputs.table(data, name, n)
    options = {"kind": kind, "lengthscale": lengthscale}
    mfree.eigh(mfree.Kernel(X[:3000], **options), k)
    seconds, result = best_time(lambda: mfree.eigh(mfree.Kernel(X, **options), k), warm=False)
    row, K = Row(seconds, note=f"{result.products} products"), mfree.Kernel(X, **options)

    def arpack(deadline):
        watched = sla.LinearOperator(K.shape, lambda x: (deadline(), K @ x)[1], dtype=K.dtype)
        return sla.eigsh(watched, k, tol=_RTOL)

    row.race("eigsh", arpack, _judge(K, result), warm=False, limit=7.5 * seconds)
    return row


def smallest_triplets(name, data, k=5):
    S = inputs.matrix(data, name)
    row, result = _ours(lambda: mfree.svd(S, k, which="smallest"))
    peers = _svd_peers(k, "SM")
    peers["LOBPCG"] = lambda A, tol: sla.svds(
        A, k, tol=tol**0.5, which="SM", solver="lobpcg", maxiter=10**4, random_state=0
    )
    _race(row, S, peers, is_right := _judge(S, result))

    def by_gram():
        squares, V = sla.eigsh((S.T @ S).tocsc(), k, sigma=0, tol=1e-8)
        return S @ V / squares**0.5, squares**0.5, V.T

    row.race("shift-invert", by_gram, is_right)
    return row


def smallest_pairs(name, data, k=5):
    L = {
        "graph Laplacian": lambda: gallery.graph_laplacian(gallery.power_law_graph(50_000)),
        "Laplacian 50³": lambda: gallery.laplacian((50, 50, 50)),
    }[name]()
    row, result = _ours(lambda: mfree.eigh(L, k, which="smallest"))
    jacobi = scipy.sparse.diags_array(1 / L.diagonal()).tocsr()
    start = np.random.default_rng(0).standard_normal((L.shape[0], k))
    peers = {
        "ARPACK": lambda A, tol: sla.eigsh(A, k, which="SA", tol=tol, ncv=40),
        "PRIMME": lambda A, tol: _primme("eigsh", A, k, which="SA", tol=tol, OPinv=jacobi),
        "LOBPCG": lambda A, tol: sla.lobpcg(
            A, start, M=jacobi, tol=tol, maxiter=10**4, largest=False
        ),
    }
    _race(row, L, peers, _judge(L, result))
    return row


def products_needed(name, k, data):
    """Times here are counts: the products that reach the triplets."""
    S, calls = _matrix(data, name), 0

    def counted(product):
        def multiply(x):
            nonlocal calls
            calls += 1
            return product(x)

        return multiply

    A = sla.LinearOperator(S.shape, counted(S.dot), counted(S.T.dot), dtype=S.dtype)
    result = mfree.svd(A, k)
    row = Row(result.products - result.check_products, is_count=True)
    row.note, is_right = f"{result.check_products} more for checks", _judge(S, result)
    for peer, call in _svd_peers(k).items():
        if 0 <= (index := _loosest(partial(call, A), is_right, 60)) < len(_TOLERANCES):
            calls = 0
            call(A, _TOLERANCES[index])
            row.peers[peer] = calls
    return row


def against_lapack(name, data):
    """The largest share of its bound that any true error takes."""
    S, value_shares, angle_shares = inputs.matrix(data, name), [], []
    left, values, right = np.linalg.svd(S.toarray(), full_matrices=False)
    seconds, middle = 0.0, (values[len(values) // 2] + values[len(values) // 2 + 8]) / 2
    for target in (
        {"k": 10},
        {"k": 50, "rtol": 1e-3},
        {"k": 5, "which": "smallest"},
        {"k": 3, "near": middle},
    ):
        if "near" in target and len(values) * S.nnz > 10**8:
            continue
        elapsed, result = best_time(partial(mfree.svd, S, **target), warm=False, budget=1e-9)
        distances = np.abs(values - target.get("near", 0 if "which" in target else 2 * values[0]))
        places = np.sort(np.argsort(distances, kind="stable")[: target["k"]])
        seconds += elapsed
        value_shares.append((np.abs(result.s - values[places]) / result.value_bounds).max())
        for found, true in ((result.U, left[:, places]), (result.Vh.T, right[places].T)):
            sines = np.linalg.norm(found - true * np.sum(true.conj() * found, axis=0), axis=0)
            is_bounded = result.angle_bounds < 1
            angle_shares.append((sines / result.angle_bounds)[is_bounded].max(initial=0))
    assert max(value_shares + angle_shares) <= 1, (value_shares, angle_shares)
    return Row(seconds, note=f"values {max(value_shares):.2f}; vectors {max(angle_shares):.2f}")


_LARGE = ["pbmc_facs", "email-Enron", "classic3", "wiki-Vote", "generated"]
_SMALL = "cryg2500 illc1033 illc1850 lp_e226 lp_share1b pde2961 rdb3200l well1850 young1c"
_SVDS = ["ARPACK", "PROPACK", "PRIMME"]


def _grid(function):
    return [
        Case(
            f"{name}{', centred' * centred}, k = {k}",
            partial(function, name, k, centred),
            name != "generated",
        )
        for name in _LARGE
        for k in (10, 50)
        for centred in (False, True)
    ]


SUITES = {
    "svd": (_grid(largest), {"Ratio": _SVDS}),
    "svd-loose": (_grid(loose), {"Ratio": ["randomized_svd"]}),
    "eigh-kernel": (
        [
            Case(f"{name}, {kind}", partial(kernel, name, kind), name in inputs.TABLES)
            for name, kind in [
                ("protein", "gaussian"),
                ("kin40k", "matern32"),
                ("uniform 3-D", "matern52"),
            ]
        ],
        {"Ratio": ["eigsh"]},
    ),
    "smallest": (
        [
            Case(name, partial(smallest_triplets, name), True)
            for name in ("illc1850", "well1850", "pde2961")
        ]
        + [
            Case(name, partial(smallest_pairs, name))
            for name in ("graph Laplacian", "Laplacian 50³")
        ],
        {"Ratio": [*_SVDS, "LOBPCG"], "With shift-invert": [*_SVDS, "LOBPCG", "shift-invert"]},
    ),
    "svd-products": (
        [
            Case(f"{name}, k = {k}", partial(products_needed, name, k), True)
            for name in ("pbmc_facs", "classic3", "wiki-Vote")
            for k in (1, 10, 50)
        ],
        {"Ratio": _SVDS},
    ),
    "svd-bounds": (
        [Case(name, partial(against_lapack, name), True) for name in [*_SMALL.split(), "classic3"]],
        {},
    ),
}
