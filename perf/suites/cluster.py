"""Two one-thread MPI ranks against one process with one thread: time, memory and traffic."""

import ctypes
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import scipy.sparse

import mfree
from perf import inputs
from perf.harness import Case, Row

_ONE_THREAD = dict.fromkeys(["NUMBA_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1")
_KERNELS = {
    "protein": ("gaussian", 1e-3),
    "kin40k": ("gaussian", 1e-2),
    "modis_temps": ("matern32", 1e-2),
    "uniform 2-D": ("matern32", 1e-2),
    "normal 8-D": ("matern52", 1e-2),
}
_MATRICES = {
    "power-law graph": lambda: mfree.gallery.power_law_graph(400_000),
    "tall, random": lambda: _tall(600_000, 50_000, 12),
}


def _tall(m, n, per_row):
    """Like a table of word counts: a few columns are common, and most are rare."""
    rng = np.random.default_rng(0)
    columns = rng.permutation(n)[(n * rng.random(m * per_row) ** 3).astype(int)].astype(np.int32)
    starts = np.arange(m + 1, dtype=np.int32) * per_row
    matrix = scipy.sparse.csr_array((rng.random(m * per_row), columns, starts), (m, n))
    matrix.sum_duplicates()
    return matrix


def _resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def _kernel_solve(comm, stored, callback, kind, shift, lengthscale):
    X, y, options = stored["X"], stored["y"], {"kind": kind, "lengthscale": lengthscale}
    K = mfree.Kernel(X, **options) if comm.size == 1 else mfree.mpi.Kernel(X, comm, **options)
    solution = mfree.solve(K, y, shift=shift, rtol=1e-6, callback=callback)
    return solution, float(solution.residual)


def _sparse(comm, stored):
    arrays = stored["data"], stored["indices"], stored["indptr"]
    S = scipy.sparse.csr_array(arrays, tuple(stored["shape"]))
    return S if comm.size == 1 else mfree.mpi.distribute(S, comm)


def _sparse_solve(comm, stored, callback):
    b = np.ones(stored["shape"][0])
    solution = mfree.solve(_sparse(comm, stored), b, rtol=1e-6, callback=callback)
    return solution, float(solution.residual)


def _svd(comm, stored, callback, k):
    result = mfree.svd(_sparse(comm, stored), k, callback=callback)
    return result, float(result.s[-1])


def _on_each_rank(folder, task, *arguments):
    """One rank takes the plain operator, so that the ratio counts all that distributing costs."""
    from mpi4py import MPI

    from mfree.backends.mpi.team import Team

    comm, steps = MPI.COMM_WORLD, []
    run = {"kernel": _kernel_solve, "sparse": _sparse_solve, "svd": _svd}[task]
    traffic = Team.of(comm).traffic

    def note_step(state):
        steps.append([time.perf_counter(), *dataclasses.astuple(traffic)])

    def timed(stride):
        comm.Barrier()
        start = time.perf_counter()
        with np.load(Path(folder, f"{comm.rank} of {comm.size}.npz")) as stored:
            arrays = {name: stored[name][::stride] for name in stored}
        result, figure = run(comm, arrays, note_step, *arguments)
        return max(comm.allgather(time.perf_counter() - start)), figure, result.iterations

    timed(4 if task == "kernel" else 1)  # loads the compiled loops
    steps.clear()
    ctypes.CDLL(None).malloc_trim(0)  # or what the first run freed would hide the second's needs
    before = _resident("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Linux then forgets the peak so far
    seconds, figure, iterations = timed(1)
    typical = np.median(np.diff(steps, axis=0), axis=0) - [0, 1, 512, 0, 0]  # less the callback's
    memory = max(comm.allgather(_resident("VmHWM") - before))
    if comm.rank == 0:
        print(json.dumps([seconds, memory, figure, iterations, typical.tolist()]))


def _compare(n, part, *task):
    """`part(rows)` gives the arrays of a rank that has those rows."""
    reports = []
    with tempfile.TemporaryDirectory() as folder:
        for size in (1, 2):
            for rank in range(size):
                rows = slice(n * rank // size, n * (rank + 1) // size)
                np.savez(Path(folder, f"{rank} of {size}"), **part(rows))
            command = ["mpiexec", "-n", str(size), sys.executable, "-m", "mpi4py", "-m", __name__]
            command.append(json.dumps([folder, *task]))
            printed = subprocess.check_output(command, env=os.environ | _ONE_THREAD)
            reports.append(json.loads(printed))
    (alone, whole, expected, *_), (seconds, memory, figure, iterations, typical) = reports
    is_right = abs(figure / expected - 1) < 1e-9 if task[0] == "svd" else figure <= 1e-6
    assert is_right, f"two ranks gave {figure}, and one {expected}"
    note = f"{memory / whole:.0%} of {whole / 1e6:.0f} MB; {iterations} iterations, typically of "
    step = "{:.3g} s, {:.0f} all-reduces ({:.0f} B) and {:.0f} messages ({:.0f} B)"
    return Row(seconds, {"one process": alone}, note=note + step.format(*typical))


def kernel_solve(name, n, data):
    X, y, lengthscale = inputs.table(data, name, n)
    task = "kernel", *_KERNELS[name], lengthscale
    return _compare(len(X), lambda rows: {"X": X[rows], "y": y[rows]}, *task)


def sparse(name, task, data):
    S = _MATRICES[name]() if name in _MATRICES else inputs.matrix(data, name)

    def part(rows):
        return {field: getattr(S[rows], field) for field in ("data", "indices", "indptr", "shape")}

    return _compare(S.shape[0], part, *task)


_TARGETS = {"two ranks": ["one process"]}
SUITES = {
    "cluster-solve": (
        [
            Case(name, partial(kernel_solve, name, 30_000), name in inputs.TABLES)
            for name in _KERNELS
        ],
        _TARGETS,
    ),
    "cluster-svd": (
        [
            Case(name, partial(sparse, name, ["svd", 20]), name not in _MATRICES)
            for name in [*_MATRICES, "pbmc_facs", "email-Enron"]
        ],
        _TARGETS,
    ),
    "cluster-sparse": (
        [Case("Laplacian 80³", partial(sparse, "Laplacian 80³", ["sparse"]))],
        _TARGETS,
    ),
}

if __name__ == "__main__":
    _on_each_rank(*json.loads(sys.argv[1]))
