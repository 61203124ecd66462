"""Threads, forks and start-up."""

import gc
import os
import shutil
import subprocess
import sys
import textwrap
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import threadpoolctl
from helpers import assert_close, draw

import mfree
from mfree import gallery
from mfree.backends.cpu import jit
from mfree.backends.cpu.threads import workers_for


def blas_threads():
    return {
        pool["num_threads"]
        for pool in threadpoolctl.threadpool_info()
        if pool["user_api"] == "blas"
    }


def run(script, **environment):
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_threads_limits_mfree_and_blas_and_restores_both(rng):
    K, x = mfree.Kernel(gallery.points(2000)), draw(rng, 2000)
    before, expected = (workers_for(1e12), blas_threads()), K @ x
    with mfree.threads(1):
        assert (workers_for(1e12), blas_threads()) == (1, {1})
        assert_close(K @ x, expected)
        mfree.solve(K, x, shift=1)
        assert blas_threads() == {1}
    assert (workers_for(1e12), blas_threads()) == before


def test_a_users_callable_keeps_its_blas_threads():
    def double(v):
        seen.update(blas_threads())
        return 2 * v

    seen = set()
    mfree.solve(double, np.ones(5))
    assert seen == blas_threads()


def test_calls_from_eight_threads_at_once(rng):
    K, b, before = mfree.Kernel(gallery.points(1500)), draw(rng, 1500), blas_threads()
    expected = mfree.solve(K, b, shift=0.1).x
    with ThreadPoolExecutor(8) as pool:
        for x in pool.map(lambda _: mfree.solve(K, b, shift=0.1).x, range(16)):
            assert np.allclose(x, expected, atol=1e-6)
    assert blas_threads() == before


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("layer", ["workqueue", "omp", "tbb"])
def test_threads_workers_ctrl_c_and_a_forked_child_under_each_layer(layer):
    script = """
        import os, signal, threading, numba, numpy as np, mfree
        from concurrent.futures import ThreadPoolExecutor
        from joblib import Parallel, delayed
        try:
            numba.get_num_threads()
        except ValueError:
            raise SystemExit(print("absent"))
        K, x = mfree.Kernel(mfree.gallery.points(2000)), np.ones(2000)
        expected = K @ x
        with ThreadPoolExecutor(8) as pool:
            print(all(np.allclose(y, expected) for y in pool.map(K.matvec, [x] * 24)))
        print(np.allclose(Parallel(2)(delayed(K.matvec)(x) for _ in range(2)), expected))

        huge = mfree.Kernel(mfree.gallery.points(1_000_000))  # a product takes many minutes
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            huge @ np.ones(1_000_000)
        except KeyboardInterrupt:
            print(np.allclose(K @ x, expected), flush=True)
        if (child := os.fork()) == 0:
            os._exit(0 if np.allclose(K @ x, expected) else 1)
        print(os.waitpid(child, 0)[1])
    """
    printed = run(script, NUMBA_THREADING_LAYER=layer)
    if printed == ["absent"]:
        pytest.skip(f"Numba has no {layer} layer here")
    assert printed == ["True", "True", "True", "0"]


def test_the_caller_does_the_parts_of_helpers_that_never_come(monkeypatch, rng):
    K, x = mfree.Kernel(gallery.points(2000)), draw(rng, 2000)
    expected = K @ x
    monkeypatch.setattr("mfree.backends.cpu.pool._start_thread", lambda slot: None)
    monkeypatch.setattr(jit, "pool", type(jit.pool)())
    assert np.array_equal(K @ x, expected)


def test_an_exception_in_any_worker_is_raised():
    def part(worker, workers, size):
        return np.zeros(size if worker == workers - 1 else 1).size

    loop, workers = jit.parallel(part, cache=False), workers_for(1e12)
    with pytest.raises(RuntimeError, match="memory"):
        loop(workers, 1 << 58)
    assert loop(workers, 5) == workers + 4


def test_an_install_where_no_folder_can_be_written(tmp_path):
    # Permissions do not stop root, but a file in the place of each folder does.
    package, blocked = tmp_path / "mfree", tmp_path / "blocked"
    shutil.copytree(
        Path(mfree.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    for path in [blocked, *(file.parent / "__pycache__" for file in package.rglob("__init__.py"))]:
        path.touch()
    script = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import mfree
        print(mfree.__file__, *mfree.Diagonal([2.0, 3.0]) @ [1, 1])
    """
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked / "home"))
    assert run(script, **homes) == [str(package / "__init__.py"), "2.0", "3.0"]
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the address space")
def test_a_memory_limit_refuses_large_requests_and_guides_automatic_choices():
    script = """
        import resource
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
        import numpy as np, mfree
        K = mfree.Kernel(mfree.gallery.points(40_000))
        for call in (K.toarray, lambda: mfree.nystrom(K, 9000), lambda: mfree.svd(K),
                     lambda: mfree.svd(K, 5000), lambda: mfree.eigh(K, 5000)):
            try:
                call()
            except MemoryError as error:
                print("GB" in str(error))
        print(mfree.solve(K, np.ones(40_000), shift=1.0, rtol=1e-3).converged)
    """
    assert run(script, OMP_NUM_THREADS="2") == ["True"] * 6


def test_repeated_calls_free_their_arrays_without_the_garbage_collector():
    L, X = gallery.laplacian((60, 50)), gallery.points(1500)
    calls = {
        "solve": lambda: mfree.solve(L, np.ones(3000)),
        "kernel solve": lambda: mfree.solve(mfree.Kernel(X), X[:, 0], shift=1e-3),
        "lstsq": lambda: mfree.lstsq(L, np.ones(3000), shift=1.0),
        "Inverse": lambda: mfree.Inverse(L) @ np.ones(3000),
        "nystrom": lambda: mfree.nystrom(L, 10),
        "svd": lambda: mfree.svd(L, 2, rtol=0.01),
        "smallest svd": lambda: mfree.svd(L, 2, which="smallest"),
        "eigh": lambda: mfree.eigh(L, 2, which="smallest"),
        "trace": lambda: mfree.trace(L @ L @ L, rtol=0.1),
        "logdet": lambda: mfree.logdet(L, rtol=0.1),
        "likelihood": lambda: mfree.gaussian_likelihood(mfree.Kernel(X), X[:, 0], noise=0.1),
    }
    kept = {}
    for name, call in calls.items():
        call()
        gc.disable()
        tracemalloc.start()
        try:
            call()
            kept[name] = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
            gc.enable()
    assert {name: size for name, size in kept.items() if size > 40_000} == {}


def test_import_compiles_nothing_and_follows_omp_num_threads():
    script = """
        from numba.core import event
        with event.install_recorder("numba:compile") as recorder:
            import mfree
        from mfree.backends.cpu.threads import workers_for
        print(len(recorder.buffer), workers_for(1e12))
    """
    assert run(script, OMP_NUM_THREADS="1") == ["0", os.environ.get("NUMBA_NUM_THREADS", "1")]
