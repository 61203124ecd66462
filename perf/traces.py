"""The trace of a callable at equal products: RMS errors of mfree and of matfree's estimators."""

import argparse
from functools import partial

import numpy as np

import mfree
from mfree import gallery
from perf.calibration import SPECTRA, N, behind_callable

SEEDS = 200
_GENERAL = {
    "±j⁻²": lambda: gallery.with_eigenvalues(
        SPECTRA["j⁻²"] * np.where(np.arange(N) % 3 == 1, -1, 1)
    ),
    "j⁻², not symmetric": lambda: (
        gallery.with_singular_values(SPECTRA["j⁻²"], (N, N))
        + gallery.with_eigenvalues(SPECTRA["j⁻²"])
    ),
}
NAMES = ["flat", "j⁻¹", "j⁻²", "0.8ʲ", "gapped", "step", *_GENERAL]


def by_matfree(matrix, products, is_semidefinite):
    import jax
    from matfree import stochtrace

    jax.config.update("jax_enable_x64", True)
    stored, like = jax.numpy.asarray(matrix), jax.numpy.ones(N)
    plain, left_out = stochtrace.estimator_monte_carlo, stochtrace.estimator_leave_one_out
    signs = partial(stochtrace.sampler_signs, like)
    sphere = partial(stochtrace.sampler_sphere, like)
    estimators = {
        "Hutchinson": plain(stochtrace.monte_carlo_trace(), signs(num=products)),
        "XTrace": left_out(stochtrace.leave_one_out_xtrace(), sphere(num=products // 2)),
    }
    if is_semidefinite:
        estimators["XNysTrace"] = left_out(
            stochtrace.leave_one_out_xnystrace(), sphere(num=products)
        )
    keys = jax.random.split(jax.random.PRNGKey(0), SEEDS)
    return {
        name: np.array(jax.lax.map(partial(estimate, lambda v: stored @ v), keys))
        for name, estimate in estimators.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m perf.traces", description=__doc__)
    parser.add_argument("products", nargs="*", type=int, default=[40, 120])
    peers, budgets = ["Hutchinson", "XTrace", "XNysTrace"], parser.parse_args().products
    print(f"| Spectrum | Products | mfree | {' | '.join(peers)} | ÷ best | Hutchinson ÷ mfree |")
    print("| --- " * 8 + "|")
    for name in NAMES:
        matrix = _GENERAL[name]() if name in _GENERAL else gallery.with_eigenvalues(SPECTRA[name])
        for products in budgets:
            A = behind_callable(matrix)
            call = partial(mfree.trace, A, rtol=0, budget=products, check=False)
            found = by_matfree(matrix, products, name in SPECTRA)
            found["mfree"] = np.array([call(rng=seed).value for seed in range(SEEDS)])
            rms = {k: np.sqrt(np.mean((v / matrix.trace() - 1) ** 2)) for k, v in found.items()}
            ours = rms.pop("mfree")
            cells = " | ".join(f"{rms[peer]:.1e}" if peer in rms else "" for peer in peers)
            ratios = f"{ours / np.nanmin(list(rms.values())):.2f} | {rms['Hutchinson'] / ours:.3g}"
            print(f"| {name} | {products} | {ours:.1e} | {cells} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
