"""The cluster back end, on real ranks of this machine."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
MPIEXEC = shutil.which("mpiexec")
needs_mpi = pytest.mark.skipif(
    not (MPIEXEC and importlib.util.find_spec("mpi4py")), reason="needs mpi4py and mpiexec"
)


def on_ranks(count, *arguments):
    command = [MPIEXEC, "-n", str(count), sys.executable, "-m", "mpi4py", *map(str, arguments)]
    threads = {"OPENBLAS_NUM_THREADS": "1"}  # for the tests' own NumPy calls
    # The limit only tells a hang from a first run, which compiles.
    return subprocess.run(
        command, env=os.environ | threads, capture_output=True, text=True, timeout=1200
    )


@needs_mpi
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_cases_on_ranks(ranks):
    options = "-x", "-q", "-p", "no:cacheprovider"
    run = on_ranks(ranks, "-m", "pytest", *options, HERE / "cases_on_ranks.py")
    assert run.returncode == 0, run.stdout + run.stderr
    assert run.stdout.count(" passed") == ranks


FAILS_BEFORE_ITS_OWN_COLLECTIVE = """
import numpy as np
from mpi4py import MPI
import mfree.mpi

mfree.backends.mpi.team.PATIENCE_SECONDS = 0.2
comm = MPI.COMM_WORLD

def product(v):
    if comm.rank == 1:
        raise OSError("rank 1 cannot read its rows")
    comm.Barrier()
    return v

mfree.solve(mfree.mpi.distribute(product, comm, shape=(5, 5), dtype=float), np.ones(5))
"""


@needs_mpi
def test_a_fault_inside_the_users_own_communication_aborts_the_job():
    run = on_ranks(2, "-c", FAILS_BEFORE_ITS_OWN_COLLECTIVE)
    assert run.returncode != 0
    assert "rank 1 cannot read its rows" in run.stderr


@needs_mpi
def test_the_manual():
    page = (HERE.parent / "docs" / "cluster.md").read_text("utf-8")
    run = on_ranks(2, "-c", "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)))
    assert run.returncode == 0, run.stderr
