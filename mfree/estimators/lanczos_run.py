"""f(A) on the columns of a block, by one Lanczos run that goes as deep as a tolerance needs.

With T a column's tridiagonal matrix, f(T)e₁ holds the coefficients of f(A)v, and its first entry is
the Gauss rule for vᴴf(A)v. Three things estimate the truncation. One is how fast the result
still changes. Another is the Gauss–Radau rule with a node below the spectrum. The last is the worst
that one eigenvalue could do, wherever it may lie and f does more than its values at the nodes show.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mfree.backends.space import Block
from mfree.core.costs import PER_CALL
from mfree.estimators.formed import FormingIsCheaper, forming_cost
from mfree.estimators.functions import snapped
from mfree.estimators.interval import has_tolerance, products_left
from mfree.estimators.problem import Problem
from mfree.estimators.remainder import Remainder, Ritz, eigenpairs, faint_first_entries
from mfree.estimators.suspects import Scout
from mfree.krylov.tridiagonal import Tridiagonal

_GROWTH = 1.15  # of the depth between two looks
_DEEPEST = 6000  # where T's eigenvectors take 300 MB
_DEEP = 1000  # from where T's eigenvectors take much of the time
_LOOKS_COST = 1.5e4  # of all a column's looks, for each entry of the last T
_HUGE = 1e150


class Rule(NamedTuple):
    nodes: np.ndarray
    vectors: np.ndarray
    values: np.ndarray  # of f

    @property
    def weights(self) -> np.ndarray:
        return self.vectors[0] ** 2

    def mean(self, values: np.ndarray) -> np.ndarray:
        return np.tensordot(self.weights, values, 1)

    def coefficients(self, length: int) -> np.ndarray:
        """f(T)e₁, padded with zeros."""
        out = np.zeros(length, self.values.dtype)
        out[: len(self.nodes)] = self.vectors @ (self.vectors[0] * self.values)
        return out


def _norm(values: np.ndarray) -> Any:
    return np.hypot.reduce(np.abs(values), axis=-1)


def _still_to_come(changes: list[Any], least_share: Any = 0.3) -> Any:
    """The sum of a sequence's future changes, from its last three, with a margin."""
    if len(changes) < 3:
        return np.inf
    first, second, third = changes[-3:]
    ratio = np.minimum((second + third) / np.maximum(first + second, 1e-300), 0.87)
    return np.maximum(third, ratio * second) * np.maximum(3 * ratio / (1 - ratio), least_share)


class LanczosRun:
    """Of a block, which is left as it is. With `keeps_basis`, as much is kept as memory allows.

    Random probes, and directions drawn from them, show the whole spectrum. Any other block may hold
    next to nothing of an eigenvector that still decides the result, and needs a `scout`.
    """

    def __init__(
        self,
        problem: Problem,
        block: Block,
        *,
        keeps_basis: bool = False,
        scout: Scout | None = None,
        stretch: float = 1.0,
    ) -> None:
        A = problem.A
        self._problem, self._block, self._space = problem, block, A.domain
        self._eps, self.columns = float(np.finfo(block.dtype).eps), block.shape[1]
        size = A.shape[0] * self.columns * block.dtype.itemsize
        self._capacity = max(int(problem.memory / size) - 6, 0) * keeps_basis
        self._needs_basis = keeps_basis
        self._start = lambda capacity: Tridiagonal(A, A.domain.copy(block), capacity, stretch)
        self._lanczos = self._start(self._capacity)
        self._scout = scout
        self._negligible = 1e-3 / A.shape[0]  # of a random probe's weight
        self.lengths, self.depth = self._lanczos.lengths, 0
        self._deepest = min(_DEEPEST, max(math.sqrt(problem.memory / 24), 200), 50 * A.shape[0])
        # Where a look costs several steps, it is cheaper to overshoot.
        self._stride = 4 if A.shape[0] > 100 and A.cost(self.columns) < 2 * PER_CALL else 1
        self._scale, self._next_look = 0.0, self._stride
        self._ends = np.full(self.columns, _DEEPEST + 1)  # the depths of invariant subspaces
        self.has_settled = False
        self._rules: dict[int, Rule] = {}
        self._ritz: dict[int, Ritz] = {}

    @property
    def _noise(self) -> float:
        return 8 * self._eps * (self._scale + self._problem.cancelled)

    def _spare_products(self) -> float:
        """After those for making a basis again that does not fit."""
        is_remade = self._needs_basis and self.depth >= self._capacity
        return products_left(self._problem.monitor) - self.columns * is_remade * self.depth

    def _may_step(self) -> bool:
        is_open = self.depth < min(self._deepest, self._ends.max())
        is_affordable = self._spare_products() >= self.columns
        return is_open and is_affordable and not self._problem.monitor.stopped

    def _give_way(self) -> None:
        """Leave a run that goes on and on to the exact route, or else limit it."""
        problem, depth = self._problem, self.depth
        # At a jump the error falls only as 1/depth, which a default goal does not justify.
        is_default = self._scout is None and not has_tolerance(problem.monitor)
        if depth >= _DEEP and is_default and problem.survey.has_jumps:
            self._deepest = depth
        # Exact arithmetic would have ended by now, and rounding can keep a run going for very long.
        is_overdue = depth >= min(self._deepest, 2 * self._space.size + 21)
        if (is_overdue or depth >= _DEEP) and not problem.monitor.stopped:
            spent = math.inf if is_overdue else _LOOKS_COST * self.columns * depth**2
            if forming_cost(problem.A, 12, problem.monitor, problem.memory) < spent:
                raise FormingIsCheaper

    def _advance(self, shown: float) -> bool:
        """Step to the next look. Returns whether further steps are possible."""
        lanczos = self._lanczos
        while True:
            lanczos.step()
            self.depth += 1
            sizes = np.hypot(lanczos.alphas[-1], lanczos.betas[-1])
            if not math.isfinite(largest := float(sizes.max())):
                raise ValueError(f"products with A overflow {self._block.dtype}; scale A down")
            self._scale = max(self._scale, largest)
            if (has_ended := lanczos.betas[-1] <= 4 * self._eps * sizes).any():
                self._ends[has_ended] = np.minimum(self._ends[has_ended], self.depth)
            self._problem.monitor.record(shown)
            if self.depth >= self._next_look or not self._may_step():
                break
        if self.depth < self._ends.max():
            self._give_way()
        stride = max(self._stride, 1 + (self.depth >= 4))
        self._next_look = max(self.depth + stride, int(self.depth * _GROWTH))
        self._alphas, self._betas = np.array(lanczos.alphas), np.array(lanczos.betas)
        self._rules.clear()
        return self._may_step()

    def _skip_ahead(self, change: float, goal: float) -> None:
        """Look less often while the goal is far. The digits rarely grow faster than depth²."""
        if 0 < goal < min(change, 0.1):
            growth = (math.log(goal) / math.log(min(change, 0.1))) ** 0.5 / _GROWTH**2
            self._next_look = max(self._next_look, int(self.depth * min(growth, 1.4)))

    def _sharpen(self, alphas: np.ndarray, betas: np.ndarray, rule: Rule) -> None:
        """Correct in place the faint weights that f magnifies. Probes have none that matter."""
        if self._scout is not None:
            nodes, vectors, values = rule
            (faint,) = (np.abs(values) > 1e4 * _norm(vectors[0] * values)).nonzero()
            if len(faint):
                vectors[0, faint] = faint_first_entries(alphas, betas, nodes, vectors, faint)

    def rule(self, column: int) -> Rule:
        """The Gauss rule."""
        if column not in self._rules:
            depth = min(self.depth, self._ends[column])
            alphas, betas = self._alphas[:depth, column], self._betas[:depth, column]
            raw, vectors = eigenpairs(alphas, betas[:-1])
            nodes = snapped(raw, self._noise, self._space.size, self._block.dtype)
            values = self._problem.f(nodes)
            self._sharpen(alphas, betas, Rule(raw, vectors, values))
            self._rules[column] = Rule(nodes, vectors, values)
            self._ritz[column] = Ritz(raw, vectors[0], betas[-1] * vectors[-1], betas)
        return self._rules[column]

    def _radau(self, column: int, node: float) -> Rule:
        """The rule that has this node, which lies outside the Gauss rule's own."""
        gauss, betas, f = self.rule(column), self._betas[:, column], self._problem.f
        last = node + betas[-1] * (betas[-1] * gauss.vectors[-1] ** 2 / (gauss.nodes - node)).sum()
        alphas = np.append(self._alphas[:, column], last)
        nodes, vectors = eigenpairs(alphas, betas)
        # The node at the other end may lie beyond the spectrum, where f could be anything.
        low, high = min(node, gauss.nodes[0]), max(node, gauss.nodes[-1])
        inside = np.clip(nodes, low, high)
        values = f.unchecked(
            np.clip(nodes, low - betas[-1] * (node > low), high + betas[-1] * (node < high))
        )
        if not (is_finite := np.isfinite(values)).all():
            values = np.nan_to_num(
                np.where(is_finite, values, f.unchecked(inside)),
                nan=_HUGE,
                posinf=_HUGE,
                neginf=-_HUGE,
            )
        self._sharpen(alphas, betas, rule := Rule(nodes, vectors, values))
        return rule

    def _doubts(self, column: int, negligible: float) -> Iterator[Rule]:
        """Rules that fit the run so far, with as much weight as it allows where f may be large."""
        problem, nodes, noise = self._problem, self.rule(column).nodes, self._noise
        if self._ends[column] <= self.depth:
            return
        # With no bound, a spectrum that looks positive is suspected of reaching down to zero.
        floor = problem.bounds.low if problem.bounds.is_tight else 0.0
        floor = floor if abs(floor) > noise else noise
        # What deflation leaves of an eigenvector may be faint, and yet matter.
        suspects = [
            (end, 0.0) for end in problem.seen if not nodes[0] - noise <= end <= nodes[-1] + noise
        ]
        for node, threshold in suspects + [(floor, negligible)] * bool(floor < nodes[0] - noise):
            if (rule := self._radau(column, node)).weights[0] >= threshold:
                yield rule

    def _note_extremes(self, columns: range) -> None:
        seen = self._problem.seen
        ends = [*seen, *(node for j in columns for node in self.rule(j).nodes[[0, -1]])]
        seen[:] = min(ends), max(ends)

    def _suspects(self, column: int) -> tuple[np.ndarray, Remainder, np.ndarray, np.ndarray]:
        """Points, the remainder there, and f there and at the nodes."""
        at_nodes, ritz = self.rule(column).values, self._ritz[column]
        at_nodes = at_nodes.reshape(len(at_nodes), -1)
        further = np.empty(0) if self._scout is None else self._scout.points
        points, values = self._problem.survey.points(ritz.nodes, at_nodes, self._noise, further)
        return points, Remainder(ritz, points), values, at_nodes

    def _hidden_from_probes(self, *, in_forms: bool) -> np.ndarray:
        """The most that one eigenvalue could add to a unit column's error. They are all alike."""
        column = int(self._ends.argmax())
        rule, noise = self.rule(column), self._noise
        if self._ends[column] <= self.depth:
            return np.zeros(rule.values.shape[1:])
        with np.errstate(all="ignore"):
            _, remainder, values, at_nodes = self._suspects(column)
            if in_forms:
                nodes, _, residuals, _ = self._ritz[column]
                beside = nodes + 1e-5 * np.minimum(np.abs(residuals), np.abs(nodes)) + noise
                at_beside = self._problem.f.where_defined(beside)
                errors = remainder.of_form(values, at_nodes, noise, beside, at_beside)
            else:
                errors = remainder.of_image(values, at_nodes, noise)
            errors = errors[remainder.weights >= self._negligible]
        return np.fmin(errors, _HUGE).max(axis=0, initial=0).reshape(rule.values.shape[1:])

    def _hidden_from_given(self, scout: Scout, column: int, limit: float) -> float:
        """The same for a unit column that may be any. The scout rules out what it can."""
        self.rule(column)
        while self._ritz[column].betas[-1] > 0:
            with np.errstate(all="ignore"):
                points, remainder, values, at_nodes = self._suspects(column)
                errors = remainder.of_image(values, at_nodes, self._noise)[:, 0]
                errors[np.isnan(errors)] = np.inf
                errors[~scout.allows(points)] = 0
                worst, is_alarming = errors.max(initial=0), errors > limit
                if worst <= 100 * limit:  # which a few more steps settle
                    return float(worst)
                # Only the run itself can settle a doubt that is in its view, or well founded.
                is_own = (remainder.weights > self._negligible) | np.isin(points, scout.eigenvalues)
                room = min(2 * self.depth + 30, self._deepest, scout.depth + self._spare_products())
                depth = int(min(max(scout.depth + 2, 1.2 * scout.depth), room))
                is_spent = depth <= scout.depth or self._problem.monitor.stopped
                if is_spent or (is_alarming & is_own).any():
                    return float(worst)
                scout.deepen(depth, self._noise)
        return 0.0

    def roundings(self, column: int) -> np.ndarray:
        """Of f at each node."""
        rule = self.rule(column)
        own = 4 * self._eps * math.sqrt(self.depth) * np.abs(rule.values)
        return own + self._problem.f.sensitivities(rule.nodes, rule.values, self._noise)

    def settle_forms(self, watched: range, allowed: Callable[[Any], Any]) -> Any:
        """Deepen until the mean of those columns' vᴴf(A)v is off by no more than is allowed for it.

        Returns the estimate of that error, rounding included.
        """
        squares = self.lengths**2
        changes: list[np.ndarray] = []
        before, shown = None, math.inf
        while True:
            may_step = self._advance(shown)
            rules = [self.rule(j) for j in watched]
            forms = np.array(
                [squares[j] * r.mean(r.values) for j, r in zip(watched, rules, strict=True)]
            )
            if before is not None:
                changes.append(np.abs(forms - before).mean(axis=0))
            before, mean = forms, forms.mean(axis=0)
            error = 0.0 if self._ends.max() <= self.depth else _still_to_come(changes)
            rounding = np.mean(
                [squares[j] * self.rule(j).mean(self.roundings(j)) for j in watched], 0
            )
            limit = np.maximum(allowed(mean), rounding)
            if not may_step or np.all(error <= limit):
                gaps = np.zeros(forms.shape)
                for place, j in enumerate(watched):
                    for doubt in self._doubts(j, self._negligible):
                        gap = np.abs(squares[j] * doubt.mean(doubt.values) - forms[place])
                        gaps[place] = np.maximum(gaps[place], gap)
                error = np.maximum(error, gaps.mean(axis=0))
            if not may_step or np.all(error <= limit):
                error = np.maximum(error, squares.mean() * self._hidden_from_probes(in_forms=True))
            if not may_step or np.all(error <= limit):
                self._note_extremes(watched)
                return error + rounding
            shown = float(np.max(error) / max(np.max(np.abs(mean)), 1e-150))

    def _doubt_images(
        self, errors: np.ndarray, limits: np.ndarray, now: np.ndarray, is_last: bool
    ) -> None:
        """Raise the errors of unit columns, whose coefficients are the rows of `now`."""
        for j, coefficients in enumerate(now):
            # A part of v that is below the tolerance matters only where f is large, which is next.
            norm = _norm(coefficients)
            negligible = min(limits[j] / norm, 1e-3) ** 2 if norm else 0.0
            for doubt in self._doubts(j, negligible):
                errors[j] = max(errors[j], _norm(doubt.coefficients(now.shape[1]) - coefficients))
        if not is_last and (errors > limits).any():
            return
        if self._scout is None:
            np.maximum(errors, self._hidden_from_probes(in_forms=False), out=errors)
            return
        for j, limit in enumerate(limits):
            errors[j] = max(errors[j], self._hidden_from_given(self._scout, j, limit))
            if errors[j] > limit:
                self._ends[j] = _DEEPEST + 1  # what looked like rounding may hold what matters

    def settle_images(self, allowed: Callable[[Any], Any]) -> np.ndarray:
        """Deepen until each f(A)v is off by no more than is allowed for its norm.

        Returns the estimates of those errors, with all rounding but `stray_rounding`.
        """
        changes: list[np.ndarray] = []
        columns, before, shown = range(self.columns), None, math.inf
        # A fast fall can be believed where a Radau rule will check it.
        least_share = 0.01 if self._problem.bounds.is_tight else 0.3
        while True:
            may_step = self._advance(shown)
            now = np.array([self.rule(j).coefficients(self.depth + 1) for j in columns])
            if before is not None:
                steps = now.copy()
                steps[:, : before.shape[1]] -= before
                changes.append(_norm(steps))
            before, norms = now, _norm(now)
            errors = np.where(self._ends <= self.depth, 0.0, _still_to_come(changes, least_share))
            limits = allowed(norms * self.lengths) / self.lengths
            if not may_step or errors.max() < math.inf:
                rounding = np.array(
                    [_norm(self.rule(j).vectors[0] * self.roundings(j)) for j in columns]
                )
                limits = np.maximum(limits - rounding, rounding)
                if not may_step or (errors <= limits).all():
                    self._doubt_images(errors, limits, now, not may_step)
                    self.has_settled = bool((errors <= limits).all())
                    if self.has_settled or not self._may_step():
                        self._note_extremes(columns)
                        return (errors + rounding) * self.lengths
            sizes = np.maximum(norms, 1e-150)
            with np.errstate(over="ignore"):
                shown = float((errors / sizes).max())
            if changes:
                self._skip_ahead(float((changes[-1] / sizes).max()), float((limits / sizes).min()))

    def stray_rounding(self) -> np.ndarray:
        """Each image's error if rounding errors fall on the eigenvector where f is largest."""
        largest = [np.abs(self.rule(j).values).max() for j in range(self.columns)]
        return 4 * self._eps * self.lengths * largest

    def images(self, values: Callable[[Rule], np.ndarray] | None = None) -> Block:
        """f(A) times the block, at the present depth; or another function, given at the nodes."""
        space, lanczos = self._space, self._lanczos
        rules = map(self.rule, range(self.columns))
        if values is not None:
            rules = (rule._replace(values=values(rule)) for rule in rules)  # type: ignore[assignment]
        weights = np.column_stack([rule.coefficients(self.depth) for rule in rules]) * self.lengths
        is_kept = len(lanczos.kept) == self.depth
        if not is_kept:
            self._lanczos.kept.clear()
            lanczos = self._start(0)
        out = space.zeros(self.columns, self._block.dtype)
        for depth, row in enumerate(weights):
            if depth and not is_kept:
                lanczos.step()
            block, factors = lanczos.kept[depth] if is_kept else lanczos.current
            space.update(out, 1, block, row * factors)
        return out

    def describe(self) -> str:
        return f"{self.depth} Lanczos steps" + ", taken twice" * (self.depth > self._capacity)
