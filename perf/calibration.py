"""How often the 95% intervals hold the truth, and how wide they are, with exact routes off.

It prints a Markdown table, and fails if a problem's coverage is below 90%, the whole's below 94%,
or a median half-width above twice the 95th percentile of the true error.
"""

import argparse
import fnmatch
import json
import math
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np

import mfree
from mfree import gallery
from perf import inputs, peers

RESULTS = Path(__file__).parent / "results" / "calibration.json"
N = 1000
_RANKS = np.arange(1.0, N + 1)
SPECTRA = {
    "flat": np.linspace(1, 3, N),
    "j⁻¹": 1 / _RANKS,
    "j⁻²": _RANKS**-2,
    "0.8ʲ": 0.8**_RANKS,
    "gapped": np.where(_RANKS <= 3, 1e3, np.linspace(1, 2, N)),
    "step": np.where(_RANKS <= 50, 1, 1e-3),
    "three tiny": np.where(_RANKS <= 3, 1e-6, np.linspace(1, 1.1, N)),
}
_SHORTCUTS = {
    "forming_cost": (math.inf, ["logdet", "trace", "diagonal", "likelihood"]),
    "columns_rival": (math.inf, ["trace", "diagonal"]),
    "factorising_cost": (math.inf, ["logdet"]),
    "known_spectrum": (None, ["logdet", "trace"]),
}


def exact_routes_off() -> ExitStack:
    stack = ExitStack()
    for name, (answer, modules) in _SHORTCUTS.items():
        for module in modules:
            stack.enter_context(
                mock.patch(f"mfree.estimators.{module}.{name}", return_value=answer)
            )
    band = "mfree.preconditioners.sparse_plan.SparsePlan._try_band"
    stack.enter_context(mock.patch(band, return_value=False))
    return stack


def behind_callable(matrix):
    return mfree.asoperator(matrix.dot, shape=matrix.shape, dtype=matrix.dtype, matmat=matrix.dot)


# A problem takes the folder of real inputs, and gives the call and the truth.


def _kernel(name, kind, data, dtype=float):
    X, y, lengthscale = inputs.table(data, name, 2000)
    K = mfree.Kernel(X.astype(dtype), kind=kind, lengthscale=lengthscale)
    return K, y, mfree.Kernel(K.X.astype(float), kind=kind, lengthscale=lengthscale)


def kernel_logdet(name, kind, shift, dtype, data):
    K, _, double = _kernel(name, kind, data, dtype)
    truth = np.linalg.slogdet(double.toarray() + shift * np.eye(K.shape[0]))[1]
    return partial(mfree.logdet, K, shift=shift), truth


def kernel_inverse(function, name, kind, shift, data):
    K = _kernel(name, kind, data)[0]
    values, vectors = np.linalg.eigh(K.toarray())
    terms = 1 / np.add.outer(values, shift)
    truth = vectors**2 @ terms if function is mfree.diagonal else terms.sum(axis=0)
    return partial(function, K, "inv", shift=shift), truth


def grid_inverse(dims, shift, data):
    truth = (1 / (gallery.laplacian_eigenvalues(dims) + shift)).sum()
    return partial(mfree.trace, gallery.laplacian(dims), "inv", shift=shift), truth


def likelihood(name, kind, data):
    K, y, _ = _kernel(name, kind, data)

    def call(**options):
        fit = mfree.gaussian_likelihood(K, y, noise=0.1, **options)
        value, error = [fit.value, *fit.gradient], [fit.error, *fit.gradient_error]
        return mock.Mock(value=np.array(value), error=np.array(error), products=fit.products)

    return call, call().value  # by Cholesky, since the exact routes are still on


def sparse(name, data):
    S = inputs.matrix(data, name)
    return partial(mfree.logdet, S), peers.sparse_logdet(S)


def grid(dims, data):
    truth = np.log(gallery.laplacian_eigenvalues(dims)).sum()
    return partial(mfree.logdet, gallery.laplacian(dims)), truth


def spectrum(function, name, f, dtype, data):
    matrix = gallery.with_eigenvalues(SPECTRA[name], dtype=dtype)
    values, vectors = np.linalg.eigh(matrix.astype(np.promote_types(dtype, float)))
    if function is mfree.logdet:
        return partial(function, behind_callable(matrix)), np.log(values).sum()
    values = values if f is None else f(values)
    truth = np.abs(vectors) ** 2 @ values if function is mfree.diagonal else values.sum(axis=0)
    return partial(function, behind_callable(matrix), f), truth


def general(dtype, data):
    matrix = gallery.with_singular_values(SPECTRA["j⁻²"], (N, N), dtype=dtype)
    matrix += gallery.with_eigenvalues(SPECTRA["j⁻²"], dtype=dtype)
    return partial(mfree.trace, behind_callable(matrix)), matrix.trace()


def graph(function, f, data):
    L = gallery.graph_laplacian(gallery.power_law_graph(2000))
    values, vectors = np.linalg.eigh(L.toarray())
    if function is mfree.logdet:
        return partial(function, L, nullspace=np.ones(2000)), np.log(values[1:]).sum()
    truth = vectors**2 @ f(values) if function is mfree.diagonal else f(values).sum(axis=0)
    return partial(function, L, f), truth


def _on_spectrum(function, name, f=None, dtype=float):
    return partial(spectrum, function, name, f, dtype)


def _heat(x):
    return np.exp(-x)


def _density(x):
    return np.exp(-(np.subtract.outer(x, np.linspace(1, 3, 9)) ** 2) / 0.02)


_KERNELS = [
    ("protein", "gaussian", 1e-3, float),
    ("kin40k", "gaussian", 1e-2, float),
    ("modis_temps", "matern32", 1e-2, float),
    ("pol", "matern32", 1e-2, float),
    ("california", "gaussian", 1e-2, float),
    ("protein", "matern52", 1e-2, np.float32),
    ("clustered 5-D", "matern12", 1e-3, float),
]
# The default 0.1%, except where a looser goal keeps 200 runs affordable.
_SPD = dict.fromkeys(inputs.SPD, {}) | {  # noqa: RUF024
    "1138_bus": {"rtol": 5e-3},
    "nos2": {"rtol": 1e-2},
    "nos3": {"rtol": 3e-3},
    "bcsstk13": {"rtol": 2e-3},
    "s3rmt3m3": {"atol": 300},
}
trace, logdet, diagonal = mfree.trace, mfree.logdet, mfree.diagonal
PROBLEMS: dict[str, tuple[Callable, dict]] = {
    **{
        f"logdet, {name}, {kind}, {shift:g}{', float32' * (dtype is not float)}": (
            partial(kernel_logdet, name, kind, shift, dtype),
            {"rtol": 3e-3},
        )
        for name, kind, shift, dtype in _KERNELS
    },
    **{f"logdet, {name}": (partial(sparse, name), options) for name, options in _SPD.items()},
    "logdet, Laplacian 20³": (partial(grid, (20, 20, 20)), {}),
    "logdet, Laplacian 60³": (partial(grid, (60, 60, 60)), {}),
    "logdet, graph without its null space": (partial(graph, logdet, None), {}),
    "logdet, flat, float32": (_on_spectrum(logdet, "flat", dtype=np.float32), {"rtol": 5e-3}),
    "logdet, j⁻¹": (_on_spectrum(logdet, "j⁻¹"), {"rtol": 3e-3}),
    "logdet, gapped": (_on_spectrum(logdet, "gapped"), {"rtol": 2e-2}),
    "logdet, three tiny": (_on_spectrum(logdet, "three tiny"), {"atol": 15}),
    "trace, flat": (_on_spectrum(trace, "flat"), {"rtol": 3e-3}),
    "trace, j⁻¹": (_on_spectrum(trace, "j⁻¹"), {"rtol": 2e-2}),
    "trace, j⁻²": (_on_spectrum(trace, "j⁻²"), {"rtol": 3e-3}),
    "trace, j⁻², float32": (_on_spectrum(trace, "j⁻²", dtype=np.float32), {"rtol": 1e-2}),
    "trace, 0.8ʲ": (_on_spectrum(trace, "0.8ʲ"), {}),
    "trace, gapped": (_on_spectrum(trace, "gapped"), {"rtol": 3e-3}),
    "trace, step": (_on_spectrum(trace, "step"), {"rtol": 3e-3}),
    "trace, not symmetric": (partial(general, float), {"rtol": 3e-3}),
    "trace, not Hermitian, complex": (partial(general, complex), {"rtol": 1e-2}),
    "trace of the inverse, j⁻¹": (_on_spectrum(trace, "j⁻¹", np.reciprocal), {"rtol": 2e-2}),
    "trace of the inverse, three tiny": (_on_spectrum(trace, "three tiny", np.reciprocal), {}),
    "trace of the inverse, Laplacian 70²": (partial(grid_inverse, (70, 70), 1e-3), {"rtol": 0.05}),
    "trace of the inverse, protein, three shifts": (
        partial(kernel_inverse, trace, "protein", "gaussian", [1e-3, 1e-2, 1e-1]),
        {"rtol": 1e-2},
    ),
    "diagonal of the inverse, modis_temps": (
        partial(kernel_inverse, diagonal, "modis_temps", "matern32", 1e-2),
        {"rtol": 0.5},
    ),
    "trace of exp(−L), graph": (partial(graph, trace, _heat), {"rtol": 2e-2}),
    "spectral density, flat": (_on_spectrum(trace, "flat", _density), {"rtol": 1e-1}),
    "diagonal, gapped": (_on_spectrum(diagonal, "gapped"), {"rtol": 2e-2}),
    "diagonal of exp(−L), graph": (partial(graph, diagonal, _heat), {"rtol": 0.3}),
    "likelihood and gradient, modis_temps": (partial(likelihood, "modis_temps", "matern32"), {}),
    "likelihood and gradient, kin40k": (partial(likelihood, "kin40k", "gaussian"), {}),
}
QUICK = ["logdet, Laplacian 20³", "logdet, gapped", "trace, j⁻²", "trace, flat", "trace of exp*"]


def measure(name: str, data: Path | None, seeds: int) -> dict:
    problem, options = PROBLEMS[name]
    call, truth = problem(data)
    start = time.process_time()
    with exact_routes_off():
        results = [call(rng=seed, check=False, **options) for seed in range(seeds)]
    misses = np.abs([result.value - truth for result in results])
    widths = np.array([result.error for result in results])
    # With several values, each has its own ratio, and the table shows their median.
    typical = np.quantile(misses, 0.95, axis=0)
    is_rounding = np.all(typical <= 1e-12 * np.abs(truth))
    return {
        "goal": ", ".join(f"{key} {value:g}" for key, value in options.items()) or "default",
        "coverage": float(np.mean(misses <= widths)),
        "width": None if is_rounding else float(np.median(np.median(widths, axis=0) / typical)),
        "products": float(np.median([result.products for result in results])),
        "seeds": seeds,
        "seconds": time.process_time() - start,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m perf.calibration", description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"], help="globs on the problems' names")
    parser.add_argument("--data", type=Path, help="a folder of real inputs: tables/ and spd/")
    parser.add_argument("--seeds", type=int, default=200)
    parser.add_argument("--quick", action="store_true", help="a few cheap problems")
    parser.add_argument("--resume", action="store_true", help="keep the results of earlier runs")
    options = parser.parse_args()

    patterns, real = QUICK if options.quick else options.patterns, [*inputs.TABLES, *inputs.SPD]
    names = [
        name
        for name in PROBLEMS
        if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)
        and (options.data or not set(name.split(", ")) & set(real))
    ]
    RESULTS.parent.mkdir(exist_ok=True)
    saved = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in names:
        if not (options.resume and saved.get(name, {}).get("seeds") == options.seeds):
            saved[name] = measure(name, options.data, options.seeds)
            RESULTS.write_text(json.dumps(saved, indent=1))
            print(name, saved[name], file=sys.stderr, flush=True)

    rows = [saved[name] for name in names]
    print("| Problem | Goal | Coverage | Half-width ÷ error | Products |\n" + "| --- " * 5 + "|")
    for name, row in zip(names, rows, strict=True):
        width = "at rounding level" if row["width"] is None else f"{row['width']:.2f}"
        print(
            f"| {name} | {row['goal']} | {row['coverage']:.1%} | {width} | {row['products']:.0f} |"
        )
    coverages = [row["coverage"] for row in rows]
    widest, overall = max(row["width"] or 0 for row in rows), np.mean(coverages)
    summary = f"**{overall:.1%}** (least {min(coverages):.1%}) | at most {widest:.2f}"
    print(f"| **All {len(rows)}** | | {summary} | |")
    sys.exit(int(min(coverages) < 0.9 or overall < 0.94 or widest > 2))


if __name__ == "__main__":
    main()
