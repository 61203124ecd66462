"""Log-determinants to 0.1% and heat kernels to 1e-8, each peer at its cheapest that gets there."""

import itertools
import time
import warnings
from functools import cache, partial

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg as sla
import scipy.special

import mfree
from mfree import gallery
from perf import inputs, peers
from perf.harness import PAUSE, Case, Row, best_time
from perf.suites.solves import UNTUNED, kernel_cases


def _climb(row, name, call, ladder, error, *, limit, seeds):
    """Time a peer at the first settings whose error is within 1 for every seed.

    Settings are (depth, other). A depth that is ten times off is not tried again. A peer that
    still misses in a run that outlasts the limit took at least that long.
    """
    hopeless = 0
    for settings in ladder:
        if settings[0] <= hopeless:
            continue
        times = []
        for seed in range(seeds):
            start = time.perf_counter()
            worst = error(call(*settings, seed))
            times.append(time.perf_counter() - start)
            if not worst <= 1:
                break
        if worst <= 1 or min(times) > limit:
            break
        hopeless = settings[0] if worst > 10 else hopeless
    row.peers[name] = min(times)
    row.note += f"; {name} at {settings}"
    if not worst <= 1:
        row.stopped.append(name)
        row.note += f" is {worst / 10:.2g}% off"
    time.sleep(PAUSE)


def _ladder(depths, counts):
    return sorted(itertools.product(depths, counts), key=lambda pair: pair[0] * pair[1])


def _imate(matrix, depth, samples, seed):
    import imate

    options = {"min_num_samples": samples, "max_num_samples": samples, "lanczos_degree": depth}
    return imate.logdet(matrix, method="slq", seed=seed + 1, **options)


def _gpytorch(stored, shift, rank, depth, seed):
    """Its pivoted Cholesky preconditioner and quadrature, with ten probes."""
    import torch
    from linear_operator import operators, settings

    torch.manual_seed(seed)
    noise = operators.ConstantDiagLinearOperator(torch.tensor([shift]).double(), len(stored))
    with (
        settings.max_preconditioner_size(rank),
        settings.preconditioner_tolerance(0),
        settings.max_cg_iterations(depth),
        settings.max_lanczos_quadrature_iterations(depth),
        settings.cg_tolerance(1e-2),
        warnings.catch_warnings(action="ignore"),
    ):
        return float((operators.DenseLinearOperator(torch.from_numpy(stored)) + noise).logdet())


def _ours(call, truth, **options):
    seconds, estimate = best_time(call, **options)
    off, width = (abs(number / truth) for number in (estimate.value - truth, estimate.error))
    assert estimate.converged
    assert off < 1.5e-3
    return Row(seconds, note=f"{100 * off:.1g}% off, ± {100 * width:.1g}%")


@cache
def _warm_up():
    for dimension, kind in [(2, "matern32"), (9, "matern32"), (3, "gaussian")]:
        mfree.logdet(mfree.Kernel(gallery.points(5000, dimension), kind=kind), shift=1e-2)


def kernel_logdet(name, kind, shift, data, n=15_000, with_peers=False):
    _warm_up()
    X, _, lengthscale = inputs.table(data, name, n)
    kernel = partial(mfree.Kernel, X, kind=kind, lengthscale=lengthscale)
    formed = partial(peers.shifted_kernel, X, kind=kind, lengthscale=lengthscale)

    def cholesky():
        root = scipy.linalg.cho_factor(formed(shift), True, overwrite_a=True, check_finite=False)
        return 2 * np.log(root[0].diagonal()).sum()

    seconds, truth = best_time(cholesky, warm=False)
    row = _ours(lambda: mfree.logdet(kernel(), shift=shift), truth, warm=False)
    row.peers["Cholesky"] = seconds
    if with_peers:
        import imate  # noqa: F401  (so that no import is timed)
        import linear_operator  # noqa: F401

        race = partial(_climb, row, error=lambda value: abs(value / truth - 1) / 1e-3, seeds=1)
        ranks = [(50, 10), (100, 15), (200, 20), (400, 30), (800, 40), (1600, 60), (3200, 80)]
        limit = 15 * row.seconds
        race("GPyTorch", lambda *rest: _gpytorch(formed(0).T, shift, *rest), ranks, limit=limit)
        ladder = _ladder([25, 60, 150, 400], [2, 8, 32])
        race("imate", lambda *rest: _imate(formed(shift).T, *rest), ladder, limit=limit)
    return row


def sparse(name, data):
    if is_grid := name == "Laplacian 100³":  # whose factor would take hours
        S = gallery.laplacian((100,) * 3)
        truth = np.log(gallery.laplacian_eigenvalues((100,) * 3)).sum()
    else:
        S = inputs.matrix(data, name)
        seconds, truth = best_time(lambda: peers.sparse_logdet(S))
    row = _ours(lambda: mfree.logdet(S), truth)
    if not is_grid:
        row.peers["splu"] = seconds
    if S.dtype.kind != "c":  # imate has no complex numbers
        matrix = scipy.sparse.csr_matrix(S)
        _imate(matrix, 2, 2, 0)
        depths = np.unique(np.geomspace(3, min(S.shape[0], 5000), 20).astype(int)).tolist()
        ladder = _ladder(depths, [1, 2, 4, 8, 16, 32, 64])
        _climb(
            row,
            "imate",
            partial(_imate, matrix),
            ladder,
            lambda value: abs(value / truth - 1) / 1e-3,
            limit=10 * row.seconds,
            seeds=5,
        )
    return row


def _by_chebyshev(L, t, b):
    """exp(−tL)b to rounding, from the series in Bessel functions, as an independent truth."""
    half = L.diagonal().max()
    weights = 2 * scipy.special.ive(np.arange(int(9 * (t * half) ** 0.5) + 30), t * half)
    before, now = b, b - L @ b / half
    x = weights[0] / 2 * before + weights[1] * now
    for weight in weights[2:]:
        before, now = now, 2 * (now - L @ now / half) - before
        x += weight * now
    return x


def _graph(name, data):
    if name.startswith("grid"):
        side, dimension = {"grid 1000²": (1000, 2), "grid 50³": (50, 3)}[name]
        links = gallery.laplacian((side,) * dimension) < 0
    else:
        links = inputs.matrix(data, name) != 0
    return gallery.graph_laplacian((links + links.T).astype(float))


def heat(name, t, data):
    L = _graph(name, data)
    b = np.random.default_rng(1).standard_normal(L.shape[0])
    truth = _by_chebyshev(L, t, b)

    def is_right(x):
        return np.linalg.norm(x - truth) <= 1e-8 * np.linalg.norm(truth)

    seconds, result = best_time(
        lambda: mfree.funm_multiply(L, lambda x: np.exp(-t * x), b, rtol=1e-8)
    )
    assert is_right(result.x)
    row = Row(seconds, note=f"{result.products} products")
    if t * L.diagonal().max() < 200:  # its work grows in proportion to this
        row.race("expm_multiply", lambda: sla.expm_multiply(-t * L, b), is_right, warm=False)

    def exponential(matrix):
        return scipy.linalg.expm(matrix)

    # One cycle of about the least length that suffices, and restarts at the default length.
    steps, times = result.iterations, {}
    single = [(steps * k // 10, 1) for k in (8, 9, 10)]
    restarted = [(20, -(-steps * k // 200)) for k in (10, 13, 17, 25)]
    for length, cycles in single + restarted:
        options = {"assume_a": "her", "t": -t, "rtol": 1e-14, "restart_every_m": max(length, 2)}
        call = partial(sla.funm_multiply_krylov, exponential, L, b, max_restarts=cycles, **options)
        if (is_restarted := cycles > 1) not in times:
            elapsed, x = best_time(call, warm=False)
            if is_right(x):
                times[is_restarted] = elapsed
    row.peers["funm_multiply_krylov"] = min(times.values())
    return row


_WITH_PEERS = [
    ("protein", "gaussian", 1e-3),
    ("kin40k", "gaussian", 1e-2),
    ("modis_temps", "matern32", 1e-2),
]
_GRID = [(name, kind, 1e-2) for name in inputs.TABLES for kind in ("gaussian", "matern32")]
_OTHERS = [case for case in _GRID + UNTUNED if case[:2] not in [c[:2] for c in _WITH_PEERS]]
_REAL_GRAPHS = {"email-Enron": 1, "wiki-Vote": 1}  # each with its time t
_GRAPHS = {"grid 1000²": 1, "grid 50³": 10, "power-law graph": 0.1, **_REAL_GRAPHS}

SUITES = {
    "kernel-logdet": (
        kernel_cases(partial(kernel_logdet, with_peers=True), _WITH_PEERS)
        + kernel_cases(kernel_logdet, _OTHERS),
        {"To Cholesky": ["Cholesky"], "To GPyTorch or imate": ["GPyTorch", "imate"]},
    ),
    "sparse-logdet": (
        [
            Case(name, partial(sparse, name), name in inputs.SPD)
            for name in [*inputs.SPD, "Laplacian 100³"]
        ],
        {"To imate": ["imate"], "To splu": ["splu"]},
    ),
    "heat": (
        [
            Case(f"{name}, t = {t:g}", partial(heat, name, t), name in _REAL_GRAPHS)
            for name, t in _GRAPHS.items()
        ],
        {"Ratio": ["expm_multiply", "funm_multiply_krylov"]},
    ),
}
