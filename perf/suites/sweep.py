"""The contests of `perf.sweep` over sizes and dtypes, and their growth with the size."""

import tracemalloc
from functools import partial

from perf.harness import Case, Row, best_time
from perf.sweep import clouds, graphs, signals

_FAMILIES = {"graph": graphs, "cloud": clouds, "signal": signals}


def _contest(family, name, n, dtype):
    return _FAMILIES[family].CONTESTS[name](_FAMILIES[family].build(n, dtype))


def sweep(family, name, n, dtype, data):
    return _contest(family, name, n, dtype).run(is_long=n >= 10**6)


def growth(family, name, n, data):
    """The memory is the peak of what NumPy allocates, whether or not it is ever touched."""
    figures = []
    for size in (n, 10 * n):
        call = _contest(family, name, size, "float64").ours
        seconds = best_time(call, budget=2.5)[0]
        tracemalloc.start()
        call()
        figures.append((seconds, tracemalloc.get_traced_memory()[1]))
        tracemalloc.stop()
    (small, before), (large, after) = figures
    return Row(large, note=f"{large / small:.0f}× the time; {after / before:.0f}× the memory")


_GROWN = [("graph", name, 50_000) for name in graphs.CONTESTS if name != "diagonal"]
_GROWN += [("signal", name, 50_000) for name in signals.CONTESTS]
_GROWN += [("cloud", name, 4000) for name in ("solve", "logdet", "eigh", "nystrom")]
SUITES = {
    f"sweep-{family}": (
        [
            Case(f"{name}, {dtype}, n = {n:,}", partial(sweep, family, name, n, dtype))
            for name, n, dtype in module.SETTINGS
        ],
        {"Ratio": ["best peer"]},
    )
    for family, module in _FAMILIES.items()
}
SUITES["growth"] = (
    [
        Case(f"{family}, {name}, n = {n:,} to {10 * n:,}", partial(growth, family, name, n))
        for family, name, n in _GROWN
    ],
    {},
)
