"""One call of mfree, the calls of its peers, and how their answers are judged."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from perf.harness import Row, best_time


@dataclass
class Contest:
    """`is_right(theirs, ours)` judges a peer's answer. `drop_in` is ours through `compat`."""

    ours: Callable[[], Any]
    peers: dict[str, Callable[[], Any]]
    is_right: Callable[[Any, Any], bool]
    drop_in: Callable[[], Any] | None = None

    def run(self, is_long: bool) -> Row:
        seconds, answer = best_time(self.ours)
        row = Row(seconds)
        others = {"compat": self.drop_in} if self.drop_in and not is_long else {}
        for name, call in (others | self.peers).items():
            row.race(name, call, lambda theirs: self.is_right(theirs, answer))
        timed = {name: row.peers.pop(name) for name in self.peers if name in row.peers}
        if timed:
            best = min(timed, key=timed.get)
            row.peers["best peer"] = timed[best]
            row.note = f"{best}; {row.note}".removesuffix("; ")
        return row


def tolerance(dtype):
    return 1e-3 if dtype == "float32" else 1e-8


def agrees(tol):
    return lambda theirs, ours: np.linalg.norm(theirs - ours) < tol * np.linalg.norm(ours)


def solves(times, b, tol):
    return lambda x, ours: np.linalg.norm(b - times(x)) < 2 * tol * np.linalg.norm(b)
