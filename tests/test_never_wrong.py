"""Every public function beside LAPACK. It must be right, or raise and name the true cause.

`--times 48` runs 20,000 cases.
"""

import contextlib

import numpy as np
import pytest
import scipy.sparse
from generated import CHOICES, Case
from hypothesis import given, settings
from hypothesis import strategies as st
from spectra import check_eigh, check_svd

import mfree

norm = np.linalg.norm


@contextlib.contextmanager
def excused(**causes):
    """Each keyword is a word that an error may hold, and says whether that would be true."""
    try:
        yield
    except (ValueError, mfree.ConvergenceError) as error:
        if not any(is_true and word in str(error) for word, is_true in causes.items()):
            raise


def _shifted(case):
    shift = case.pick(0, 0, 0.01, -1e-4) * (case.norm or 1)
    return shift, case.matrix + shift * np.eye(case.n), case.values + shift


def _assert_solved(case, matrix, x, b, rtol):
    assert x.shape == b.shape
    x = x.astype(np.promote_types(x.dtype, float)) * case.scale
    rounding = 20 * case.eps * (case.norm + norm(matrix, 1)) * norm(x, axis=0)
    misfit, size = norm(b - matrix @ x, axis=0), norm(b, axis=0)
    assert (misfit <= (rtol or case.eps**0.5) * size + rounding).all()
    assert (misfit <= 3 * max(rtol or 0, case.eps**0.25) * size).all()


def solves(case):
    (shift, matrix, values), b = _shifted(case), case.vectors()
    function = case.pick(mfree.solve, mfree.solve, mfree.pcg, mfree.minres)
    rtol = case.pick(None, 1e-3)
    is_hard = np.abs(values).min() * (rtol or case.eps**0.25) <= 10 * case.eps * case.norm
    is_indefinite = function is mfree.pcg and values[0] < case.noise
    guess = b / (case.scale * (case.norm or 1))
    options = case.pick({}, {}, {"x0": guess}, {"preconditioner": None})
    is_plain = function is not mfree.solve or "preconditioner" in options
    is_slow = is_hard or (is_plain and np.abs(values).min() < 1e-6 * case.norm)
    with excused(singular=is_hard, reach=is_hard, maxiter=is_slow, definite=is_indefinite):
        result = function(case.A, b, shift=shift * case.scale, rtol=rtol, **options)
        _assert_solved(case, matrix, result.x, b, rtol)


def inverse(case):
    (shift, matrix, values), b = _shifted(case), case.vectors()
    is_hard = np.abs(values).min() * case.eps**0.25 <= 10 * case.eps * case.norm
    with excused(singular=is_hard, reach=is_hard, maxiter=is_hard):
        _assert_solved(case, matrix, mfree.Inverse(case.A, shift=shift * case.scale) @ b, b, None)


def least_squares(case):
    A, matrix = case.rectangular()
    b = case.rng.standard_normal(len(matrix)).astype(case.dtype)
    shift = case.pick(0, 0.01) * case.norm**2
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    kept = values > case.noise
    is_small = (values > case.eps * case.norm) & (values < case.eps ** (1 / 3) * case.norm)
    is_hard = not shift and is_small.any()
    with excused(converge=is_hard):
        x = mfree.lstsq(A, b, shift=shift * case.scale**2).x.astype(complex) * case.scale
        gains = values[kept] / (values[kept] ** 2 + shift)
        expected = right[kept].conj().T @ (gains * (left[:, kept].conj().T @ b))
        if is_hard:  # only the fit is determined, and only as far as rounding allows
            assert norm(b - matrix @ x) <= norm(b - matrix @ expected) + case.eps**0.25 * norm(b)
        elif kept.any():
            assert norm(x - expected) <= 10 * case.eps**0.5 * gains.max() * norm(b)


def nystrom(case):
    size = case.pick({"rank": 1}, {"rank": 7}, {"rank": 400}, {"rtol": 0.05})
    sketch = case.pick("auto", "gaussian", "uniform", "importance", "pivoted")
    with excused(semidefinite=case.values[0] < -case.noise / 100):
        N = mfree.nystrom(case.A, sketch=sketch, **size)
        U, error = N.U.astype(complex), N.error / case.scale
        rest = np.linalg.eigvalsh(case.matrix - U * (N.eigenvalues / case.scale) @ U.conj().T)
        assert np.abs(rest).max() <= error + case.noise / 10
        assert rest[0] >= min(case.values[0], 0) * 1e3 - 10 * case.noise
        assert error <= size.get("rtol", np.inf) * (case.norm or 1) * 1.001


def _target(case, *ends):
    near = {"near": 0.7 * case.norm * case.scale}
    return case.pick(near, *({"which": end} for end in ("largest", "smallest", *ends)))


def svd(case):
    (A, matrix), target = case.rectangular(), _target(case)
    k, rtol = min(case.pick(1, 3, 10), *matrix.shape), case.pick(None, 1e-2)
    check_svd(mfree.svd(A, k, rtol=rtol, **target), matrix * case.scale, **target)


def eigh(case):
    target, k = _target(case, "magnitude"), min(case.pick(1, 3, 10), case.n)
    result = mfree.eigh(case.A, k, rtol=case.pick(None, 1e-2), **target)
    check_eigh(result, case.matrix * case.scale, **target)


def _assert_covered(estimate, truth, unit=1.0, slack=0.0):
    """Five half-widths of a 95% interval are beyond any bad luck."""
    error, allowed = np.abs(estimate.value / unit - truth), 5 * estimate.error / unit + slack
    assert np.all(error <= allowed) or np.mean(error <= allowed) > 0.98


def _function(case):
    """f, a shift, the true f(A + shift), its unit and rounding error, and whether it is defined."""
    shift, _, values = _shifted(case)
    is_definite = values[0] > case.noise
    size = (case.norm or 1) * case.scale
    name, true, unit, is_defined = case.pick(
        ("inv", np.reciprocal, 1 / case.scale, is_definite),
        ("sqrt", lambda x: np.sqrt(np.abs(x)), case.scale**0.5, is_definite),
        (lambda x: np.cos(3 * x / size), lambda x: np.cos(3 * x / (case.norm or 1)), 1.0, True),
    )
    with np.errstate(all="ignore"):
        images, vectors = true(values), np.linalg.eigh(case.matrix)[1]
        doubt = np.abs(true(values + case.eps * case.norm * 4) - images).max()
        truth = vectors * images @ vectors.conj().T
    return name, shift * case.scale, truth, unit, doubt, is_defined


def _excused_unless(is_defined):
    words = ["singular", "definite", "defined", "negative", "finite"]
    return excused(**dict.fromkeys(words, not is_defined))


def trace(case):
    if case.pick(True, False):
        estimate = mfree.trace(case.A, rng=case.rng)
        _assert_covered(estimate, case.values.sum(), case.scale, case.noise / 10)
        return
    f, shift, truth, unit, doubt, is_defined = _function(case)
    with _excused_unless(is_defined):
        estimate = mfree.trace(case.A, f, shift=shift, rng=case.rng)
        if is_defined:
            _assert_covered(estimate, np.trace(truth), unit, doubt)


def diagonal(case):
    no_function = None, 0, case.matrix, case.scale, case.noise / 10, True
    f, shift, truth, unit, doubt, is_defined = case.pick(_function(case), no_function)
    with _excused_unless(is_defined):
        estimate = mfree.diagonal(case.A, f, shift=shift, rng=case.rng)
        if is_defined:
            _assert_covered(estimate, truth.diagonal(), unit, doubt)


def funm_multiply(case):
    (f, shift, truth, unit, doubt, is_defined), b = _function(case), case.vectors()
    is_hard = not is_defined or doubt > 0.01 * case.eps**0.5 * norm(truth @ b) / norm(b)
    with excused(converge=is_hard), _excused_unless(is_defined):
        x = mfree.funm_multiply(case.A, f, b, shift=shift).x
        if is_defined:
            error = norm(x.astype(complex) / unit - truth @ b)
            assert error <= 10 * case.eps**0.5 * norm(truth @ b) + doubt * norm(b)


def logdet(case):
    shift, _, values = _shifted(case)
    options = case.pick({}, {}, {"preconditioner": None})
    with excused(singular=np.abs(values).min() <= case.noise, indefinite=values[0] < 0):
        estimate = mfree.logdet(case.A, shift=shift * case.scale, rng=case.rng, **options)
        assert values[0] > -1e-15 * case.norm
        if values[0] > 1e-13 * case.norm:
            doubt = 1e-15 * (case.norm / values + abs(np.log(case.scale))).sum()  # of the truth
            truth = np.log(values).sum() + case.n * np.log(case.scale)
            _assert_covered(estimate, truth, slack=doubt)


def gaussian_likelihood(case):
    y, noise = case.rng.standard_normal(case.n), case.pick(1, 0.01) * (case.norm or 1)
    is_real, values = case.matrix.dtype.kind == "f", case.values + noise
    with excused(definite=values[0] <= case.noise, singular=np.abs(values).min() <= case.noise):
        try:
            estimate = mfree.gaussian_likelihood(
                case.A, y * case.scale**0.5, noise=noise * case.scale
            )
        except TypeError:
            assert not is_real
            return
        fit = y @ np.linalg.solve(case.matrix + noise * np.eye(case.n), y)
        logs = np.log(values).sum() + case.n * np.log(2 * np.pi * case.scale)
        _assert_covered(estimate, -(fit + logs) / 2, slack=1e-14 * abs(logs))


# A check that is listed twice gets twice the cases.
CHECKS = [solves, solves, inverse, least_squares, nystrom, svd, eigh]
CHECKS += [trace, diagonal, funm_multiply, logdet, gaussian_likelihood]


@pytest.mark.parametrize("check", dict.fromkeys(CHECKS), ids=lambda check: check.__name__)
def test_right_or_says_why_not(check, times):
    @settings(max_examples=25 * times * CHECKS.count(check))
    @given(st.fixed_dictionaries({name: st.sampled_from(all) for name, all in CHOICES.items()}))
    def run(choices):
        check(Case(**choices))

    run()


@pytest.mark.parametrize("check", [solves, inverse, svd, eigh], ids=lambda check: check.__name__)
@pytest.mark.usefixtures("unformed", "searching_at_length")
def test_right_by_the_methods_of_large_problems(check, times):
    test_right_or_says_why_not(check, times)


@pytest.mark.parametrize(
    ("check", "case"),
    [
        (nystrom, ("mesh", np.float64, 41, 0, "repeated", 5560)),  # a sketch fills the space
        (nystrom, ("Kronecker", np.float32, 41, 0, "flat", 680)),
        (funm_multiply, ("csr", np.float64, 2, -1, "identity", 3138)),  # a spectrum of no width
        (solves, ("callable", np.complex128, 120, -1, "steep", 9019)),  # a late Nyström factor
        (gaussian_likelihood, ("sum", np.float64, 260, -1, "steep", 5853)),
    ],
)
def test_rare_cases(check, case):
    check(Case(*case))


@pytest.mark.parametrize("memory", [None, 1e6])
def test_a_lanczos_run_that_is_cut_short_claims_no_accuracy(memory, monkeypatch):
    monkeypatch.setattr("mfree.estimators.lanczos_run._DEEPEST", 600 if memory is None else 150)
    case = Case("callable", np.float64, 260, 0, "steep", 0)
    result = mfree.funm_multiply(case.A, "inv", b := np.ones(260), memory=memory, check=False)
    error = norm(result.x - np.linalg.solve(case.matrix, b)) / norm(result.x)
    assert result.converged == (memory is None)
    assert error < 1e-5 or not result.converged


def test_sign_probes_that_all_miss_an_edge_are_not_believed():
    edge = scipy.sparse.csr_array(([1.0, -1, -1, 1], ([0, 0, 1, 1], [0, 1, 0, 1])), (5000, 5000))
    for seed in range(60):
        estimate = mfree.logdet(edge, shift=1, preconditioner=None, rng=seed)
        _assert_covered(estimate, np.log(3))
