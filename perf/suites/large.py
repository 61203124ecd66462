"""Large and real problems: time, peak memory and accuracy, each in a process of its own."""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import mfree
from perf import inputs
from perf.harness import Case, Row


def _timed(call):
    start = time.perf_counter()
    result = call()
    return result, time.perf_counter() - start


def _peak():
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB"


def kernel_solve(name, n, kind, shift, data, lengthscale=None):
    X, y, usual = inputs.table(data, name, n)
    K = mfree.Kernel(X, kind=kind, lengthscale=lengthscale or usual)
    solution, seconds = _timed(lambda: mfree.solve(K, y, shift=shift, rtol=1e-6))
    residual = np.linalg.norm(y - K @ solution.x - shift * solution.x) / np.linalg.norm(y)
    return Row(seconds, note=f"residual {residual:.1e}; {solution.products} products; {_peak()}")


def kernel_logdet(n, data):
    X, _, lengthscale = inputs.table(data, "protein", n)
    K = mfree.Kernel(X, lengthscale=lengthscale)
    estimate, seconds = _timed(lambda: mfree.logdet(K, shift=1e-3))
    note = f"{estimate.value:.1f} ± {estimate.error:.1f}; {_peak()}"
    # Â ⪯ K ⪯ Â + E with tr E known, which brackets the truth without any quadrature.
    N = mfree.nystrom(K, 3500)
    low = N.logdet(1e-3)
    high = low + (len(X) - N.trace()) / 1e-3
    return Row(seconds, note=f"{note}; the truth is from {low:.1f} to {high:.1f}")


def triplets(name, k, data):
    S = inputs.matrix(data, name)
    mfree.svd(S, 1, rtol=0.1)  # loads the compiled loops
    result, seconds = _timed(lambda: mfree.svd(S, k))
    dense = S.toarray()
    _, values, Vh = np.linalg.svd(np.linalg.qr(dense, mode="r"))
    errors, V = np.abs(result.s - values[:k]), Vh[:k]
    sines = np.linalg.norm(result.Vh - V * np.sum(V.conj() * result.Vh, axis=1)[:, None], axis=1)
    share, angle_share = (errors / result.value_bounds).max(), (sines / result.angle_bounds).max()
    note = f"LAPACK's values are within {share:.2f} of their bounds, "
    note += f"and its vectors {angle_share:.2f}"
    return Row(seconds, note=f"{result.products} products; {note}")


def every_spd_matrix(data):
    failures, start = [], time.perf_counter()
    for path in sorted(data.glob("spd/*.mtx.gz")):
        S = inputs.matrix(data, name := path.name.removesuffix(".mtx.gz"))
        b = S @ np.random.default_rng(0).standard_normal(S.shape[0])
        for label, right, rtol in [("A·random", b, 1e-8), ("ones", np.ones(len(b)), None)]:
            solution = mfree.solve(S, right, rtol=rtol, check=False)
            residual = np.linalg.norm(right - S @ solution.x) / np.linalg.norm(right)
            if not solution.converged or residual > (rtol or 1.2e-4):
                failures.append(f"{name} with b = {label}")
    return Row(time.perf_counter() - start, note=f"not solved: {', '.join(failures) or 'none'}")


def _alone(function, data):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, data).result()


_CASES = {
    "solve, protein, n = 45,730": partial(kernel_solve, "protein", None, "gaussian", 1e-3),
    "logdet, protein, n = 45,730": partial(kernel_logdet, None),
    "solve, modis_temps, n = 60,000": partial(kernel_solve, "modis_temps", None, "matern32", 1e-2),
    "solve, plane, n = 200,000": partial(kernel_solve, "uniform 2-D", 200_000, "matern32", 1e-2),
    "svd, pbmc_facs, k = 50": partial(triplets, "pbmc_facs", 50),
    "svd, young1c, k = 10": partial(triplets, "young1c", 10),
    "solve, every matrix in spd": every_spd_matrix,
}
SUITES = {"large": ([Case(n, partial(_alone, f), "plane" not in n) for n, f in _CASES.items()], {})}
