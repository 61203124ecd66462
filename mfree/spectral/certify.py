"""Gathering the evidence that converged pairs are the wanted ones, with none missed."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from mfree.backends.space import Block
from mfree.krylov.subspace import Ritz, Subspace
from mfree.operators.base import Operator
from mfree.spectral.bounds import Evidence
from mfree.spectral.effort import projection_cost
from mfree.spectral.pairs import Pairs
from mfree.spectral.remainder import Deflated, Verdict, bold_level, examine

if TYPE_CHECKING:
    from mfree.spectral.problem import Problem


def certify(
    problem: "Problem", subspace: Subspace, ritz: Ritz, pairs: Pairs, *, is_bold: bool
) -> tuple[Evidence, Verdict]:
    """Choose a level for what the pairs and some of their neighbours leave, and test it."""
    target, space, k = problem.target, problem.space, len(pairs.values)
    values = np.append(pairs.values, ritz.values[k:])
    errors, merits = np.append(pairs.errors, ritz.residuals[k:]), target.merits(values)
    ceiling = float(merits[:k].min() + target.goals(pairs.values)[-1])
    M, count, level = problem.model_for_check(pairs, ceiling), k, ceiling
    if subspace.is_complete:
        level = float(merits[k] + errors[k]) if len(values) > k else -math.inf
    elif is_bold:
        most = len(values) if target.is_one_sided and M is problem.M else k + 1
        step = problem.effort.step(0, 1)
        count, level = bold_level(
            merits[:most],
            errors[:most],
            k,
            ceiling,
            lambda counts: step + projection_cost(space.size, counts, 1),
        )
    known = 0 if problem.excluded is None else problem.excluded.shape[1]
    vectors = space.basis(count + known, problem.dtype)
    space.assign(vectors[:, :k], pairs.right)
    if count > k:
        space.assign(vectors[:, k:count], subspace.right.combination(ritz.right[:, k:count]))
    if known:
        space.assign(vectors[:, count:], problem.excluded)
    coupling = space.inner(vectors, pairs.misfits)
    rounding = problem.rounding(pairs, coupling)
    evidence = Evidence(values[:count], errors[:count], k, level, rounding)
    if subspace.is_complete or level >= problem.best_merit():
        return replace(evidence, level=min(level, problem.best_merit())), Verdict(True)
    return evidence, _examine(problem, M, vectors, level)


def _examine(problem: "Problem", M: Operator, vectors: Block, level: float) -> Verdict:
    low, high = map(problem.in_model, problem.target.edges(level))
    if problem.target.is_one_sided:
        roots = [low] if problem.target.is_outer else [high]
    else:
        roots = [low, high]
    C = Deflated(M, vectors, roots, -1.0 if problem.target.is_outer else 1.0)
    preconditioner = plain = problem.unpreconditioned()
    inverse = problem.corrector and problem.corrector.for_check(level, vectors.shape[1])
    if inverse is not None:
        preconditioner = Deflated(inverse, vectors, [0.0] * len(roots))
    return examine(C, preconditioner, problem.goes_on, problem.rng, plain)
