"""What all public functions share: results, random streams, callbacks, progress, the seam."""

import dataclasses
import itertools
import pickle

import numpy as np
import pytest
from helpers import SKETCHES, hidden
from sealed import sealed_operator

import mfree
from mfree import gallery

MATRIX = gallery.with_eigenvalues(1 / np.arange(1.0, 701) + 1e-2)
B = np.cos(np.arange(700.0))
CALLS = {
    "solve": lambda A, **options: mfree.solve(A, B, **options),
    "block solve": lambda A, **options: mfree.solve(A, np.eye(700, 20), shift=-0.0113, **options),
    "path": lambda A, **options: mfree.solve(A, B, shift=[0, 1], **options),
    "pcg": lambda A, **options: mfree.pcg(A, B, x0=B, **options),
    "minres": lambda A, **options: mfree.minres(A, B, **options),
    "lstsq": lambda A, **options: mfree.lstsq(A, B, shift=1e-3, **options),
    "svd": lambda A, **options: mfree.svd(A, 2, **options),
    "smallest svd": lambda A, **options: mfree.svd(A, 2, which="smallest", rtol=1e-2, **options),
    "eigh": lambda A, **options: mfree.eigh(A, 2, **options),
    "interior eigh": lambda A, **options: mfree.eigh(A, 2, near=0.2, **options),
    "trace": lambda A, **options: mfree.trace(A, rtol=3e-3, **options),
    "logdet": lambda A, **options: mfree.logdet(A, preconditioner=None, **options),
    "trace of f": lambda A, **options: mfree.trace(A, "exp", shift=[0, 1], budget=600, **options),
    "diagonal": lambda A, **options: mfree.diagonal(A, budget=600, **options),
    "diagonal of f": lambda A, **options: mfree.diagonal(A, "sqrt", budget=690, **options),
    "funm": lambda A, rng=None, **options: mfree.funm_multiply(A, "log", B, **options),
    "likelihood": lambda A, **options: mfree.gaussian_likelihood(
        A, B, noise=1 + B**2, preconditioner=None, **options
    ),
    "nystrom": lambda A, **options: mfree.nystrom(A, rtol=0.1, **options),
}
each_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def as_hermitian(function):
    return mfree.asoperator(function, shape=MATRIX.shape, dtype=float, hermitian=True)


def answer(result):
    names = "x", "s", "w", "value", "eigenvalues"
    return next(getattr(result, name) for name in names if hasattr(result, name))


@each_call
def test_results_are_frozen_short_and_pickle(call):
    result = call(hidden(MATRIX))
    assert np.array_equal(answer(pickle.loads(pickle.dumps(result))), answer(result))
    assert repr(result).startswith(type(result).__name__)
    assert len(repr(result)) < 200
    with pytest.raises((dataclasses.FrozenInstanceError, AttributeError)):
        result.converged = False


@each_call
def test_products_are_counted(call):
    def multiply(v):
        calls.append(1)
        return MATRIX @ v

    calls = []
    assert call(as_hermitian(multiply)).products == len(calls)


@each_call
def test_same_call_gives_the_same_bits(call):
    A = hidden(MATRIX)
    assert np.array_equal(answer(call(A)), answer(call(A)))
    assert np.array_equal(answer(call(A, rng=5)), answer(call(A, rng=np.random.default_rng(5))))


@each_call
def test_a_callable_may_reuse_its_buffer_or_overwrite_its_argument(call):
    buffer = np.empty(len(MATRIX))

    def reusing(v):
        return np.matmul(MATRIX, v, out=buffer)

    def overwriting(v):
        v[:] = MATRIX @ v
        return v

    clean = answer(call(as_hermitian(lambda v: MATRIX @ v)))
    for function in (reusing, overwriting):
        assert np.array_equal(answer(call(as_hermitian(function))), clean)


@each_call
def test_nan_from_a_callable_is_an_error_that_names_it(call):
    calls = itertools.count(1)

    def flaky(v):
        return MATRIX @ v * (np.nan if next(calls) == 5 else 1)

    with pytest.raises(ValueError, match="flaky returned NaN"):
        call(as_hermitian(flaky))
    assert next(calls) == 6


def test_seeds_differ():
    first, second = (mfree.trace(hidden(MATRIX), rtol=0.1, rng=seed) for seed in (1, 2))
    assert first.value != second.value


@each_call
def test_callback_sees_each_iteration_and_can_stop(call):
    seen = []
    result = call(hidden(MATRIX), callback=seen.append)
    assert [state.iteration for state in seen] == list(range(1, len(seen) + 1))
    assert [state.residual for state in seen] == list(result.history)
    assert seen[-1].products <= result.products
    stopped = call(hidden(MATRIX), callback=lambda state: True)
    assert not stopped.converged
    assert stopped.products < result.products


@each_call
def test_progress_bar_only_on_request(call, capsys):
    call(hidden(MATRIX))
    assert capsys.readouterr() == ("", "")
    call(hidden(MATRIX), progress=True)
    assert "products" in capsys.readouterr().err


def test_convergence_error_pickles():
    with pytest.raises(mfree.ConvergenceError) as caught:
        mfree.pcg(MATRIX, B, maxiter=1)
    assert pickle.loads(pickle.dumps(caught.value)).result.iterations == 1


def test_estimate_prints_the_digits_that_matter():
    fields = {"converged": True, "products": 0, "method": "", "history": np.zeros(0)}
    estimate = mfree.Estimate(value=-54892.1234, error=3.41, **fields)
    assert repr(estimate) == "Estimate(-54892.1 ± 3.4)"


@each_call
def test_algorithms_touch_vectors_only_through_the_space(call):
    sealed, plain = call(sealed_operator(MATRIX)), call(hidden(MATRIX))
    assert np.allclose(answer(sealed), answer(plain), rtol=1e-2, atol=1e-3)


@pytest.mark.parametrize("sketch", SKETCHES)
def test_sketches_touch_vectors_only_through_the_space(sketch):
    A = sealed_operator(MATRIX)
    N, expected = (mfree.nystrom(M, 20, sketch=sketch).grow(30) for M in (A, hidden(MATRIX)))
    assert np.allclose(N.solve(B, 0.1), expected.solve(B, 0.1))
    assert mfree.logdet(A, preconditioner=N).converged
    assert mfree.pcg(mfree.Gram(A) + 2 * A, B, preconditioner=N).converged
    assert mfree.svd(mfree.Dilation(mfree.Centered(A)), 1).converged
