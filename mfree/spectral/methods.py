"""Setting up Lanczos or Davidson's method for a problem."""

from typing import Any

from mfree.backends.space import Block, Space
from mfree.core.checks import check_finite
from mfree.krylov.davidson import Davidson
from mfree.krylov.lanczos import Lanczos
from mfree.krylov.semiorthogonal import SemiorthogonalLanczos
from mfree.operators.base import Operator
from mfree.spectral.corrections import Interior, LowEnd, Pencil
from mfree.spectral.problem import Method, Problem


def lanczos(problem: Problem, name: str, A: Operator, kind: type[Lanczos] = Lanczos) -> Method:
    def subspace(start: Block) -> Lanczos:
        capacity = problem.k + problem.effort.margin(problem.k, start.shape[1])
        is_plain = kind is Lanczos and problem.excluded is None and isinstance(A.domain, Space)
        is_loose = is_plain and start.shape[1] == 1 and not problem.effort.is_expensive(problem.k)
        arguments = A, start, capacity, problem.rng, problem.excluded
        return SemiorthogonalLanczos(*arguments) if is_loose else kind(*arguments)

    return Method(f"Lanczos on {name}", subspace, problem.effort.width(problem.k))


def corrector(problem: Problem, pencil: Pencil, preconditioner: Any) -> LowEnd | Interior:
    """For the smallest values or for interior ones."""
    width = 1 if problem.effort.is_expensive(problem.k) else 4 * max(problem.tracked // 8, 1)
    kind = Interior if problem.target.which == "near" else LowEnd
    return kind(problem, pencil, preconditioner, width)


def davidson(
    problem: Problem, name: str, A: Operator, correct: Any, kind: type[Davidson] = Davidson
) -> Method:
    problem.corrector, width = correct, correct.width

    def subspace(start: Block) -> Davidson:
        capacity = problem.k + problem.effort.margin(problem.k, width)
        options: Any = {"tracked": problem.tracked, "width": width, "correct": problem.corrector}
        if problem.target.which == "near":
            near = problem.target.near
            options["centre"] = near if kind.is_triplets else problem.in_model(near)
        return kind(A, start, capacity, problem.rng, problem.excluded, **options)

    return Method(f"Davidson on {name}", subspace, width)


def given_block(A: Operator, vectors: Any, most: int) -> Block:
    """The user's guesses at vectors of A's domain."""
    block, _ = A.domain.adopt(vectors, "start")
    check_finite(A.domain.norms(block), "start")
    if not block.shape[1] or (block.dtype.kind == "c" and A.dtype.kind != "c"):
        raise ValueError("start must hold at least one vector, and be real if A is")
    return A.domain.copy(block[:, :most], A.dtype)
