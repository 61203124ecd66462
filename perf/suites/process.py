"""Starting up, and behaving in a long-lived process. Each case runs in new processes."""

import os
import subprocess
import sys
import tempfile
from functools import partial

from perf.harness import Case, Row

_SETUP = """
import time, numpy as np, mfree
L, X = mfree.gallery.laplacian((150, 150)), mfree.gallery.points(6000, 5)
K, b, y = mfree.Kernel(X, kind="matern32"), np.ones(22_500), X[:, 0]
"""
_CALLS = {
    "sparse solve": "mfree.solve(L, b)",
    "kernel solve": "mfree.solve(K, y, shift=1e-2)",
    "svd": "mfree.svd(mfree.Centered(L), 5, rtol=1e-2)",
    "eigh, smallest": "mfree.eigh(L, 5, which='smallest')",
    "sparse logdet": "mfree.logdet(L)",
    "gaussian_likelihood": "mfree.gaussian_likelihood(K, y, noise=1e-2)",
}


def _printed(script, **environment):
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, check=True)
    return [float(word) for word in done.stdout.split()]


def _timed(statement):
    return f"start = time.perf_counter(); {statement}; print(time.perf_counter() - start)\n"


def importing(data):
    script = "import time, numba, scipy.sparse.linalg\n" + _timed("import mfree")
    with tempfile.TemporaryDirectory() as folder:  # for the bytecode, which the first run writes
        cached = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        seconds = min(_printed(script, **cached)[0] for _ in range(4))
    return Row(seconds, note="beyond Numba and SciPy")


def first_call(name, data):
    script = _SETUP + 2 * _timed(_CALLS[name])
    with tempfile.TemporaryDirectory() as cache:
        (cold, _), (warm, again) = (_printed(script, NUMBA_CACHE_DIR=cache) for _ in range(2))
    return Row(
        again, note=f"a first call adds {cold - again:.1f} s cold, {warm - again:.2f} s cached"
    )


def interrupt(data):
    script = """
import os, signal, threading, time, numpy as np, mfree
signal.signal(signal.SIGINT, signal.default_int_handler)
mfree.Kernel(mfree.gallery.points(3000)) @ np.ones(3000)
K, start = mfree.Kernel(mfree.gallery.points(10**6)), time.perf_counter()
threading.Timer(2, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    K @ np.ones(10**6)
except KeyboardInterrupt:
    print(time.perf_counter() - start - 2)
"""
    return Row(_printed(script)[0], note="from the signal to the exception")


def repetition(data):
    script = """
import resource, time, numpy as np, mfree
L, X = mfree.gallery.laplacian((30, 30)), mfree.gallery.points(400)
start = time.perf_counter()
for turn in range(1050):
    mfree.solve(L, np.ones(900)), mfree.svd(L, 2, rtol=0.1), mfree.logdet(L, rtol=0.1)
    mfree.solve(mfree.Kernel(X), X[:, 0], shift=0.1)
    if turn in (49, 1049):
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3)
print(time.perf_counter() - start)
"""
    before, after, seconds = _printed(script)
    return Row(seconds, note=f"the peak memory grew by {after - before:.1f} MB")


SUITES = {
    "process": (
        [
            Case("import", importing),
            *(Case(name, partial(first_call, name)) for name in _CALLS),
            Case("Ctrl-C in a long product", interrupt),
            Case("1,000 rounds of four calls", repetition),
        ],
        {},
    )
}
