"""Timing contenders on one case, and printing the tables."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

# Idle thread pools spin for a while, and would slow whoever comes next.
PAUSE = 0.12


class OutOfTime(Exception):
    """Raised from a peer's loop once it has run long enough to prove the target."""


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._end = time.perf_counter() + seconds

    def __call__(self, *unused: Any) -> None:
        if time.perf_counter() > self._end:
            raise OutOfTime


@dataclass
class Case:
    """`run(data)` returns a `Row`. `data` is the folder of real inputs, or None."""

    name: str
    run: Callable[[Any], "Row"]
    needs_data: bool = False


@dataclass
class Row:
    """Seconds for mfree and for each peer. Peers in `stopped` took at least that long."""

    seconds: float
    peers: dict[str, float] = field(default_factory=dict)
    stopped: list[str] = field(default_factory=list)
    note: str = ""
    is_count: bool = False  # of products, in place of seconds

    def ratio(self, names: list[str]) -> float | None:
        times = [self.peers[name] for name in names if name in self.peers]
        return min(times) / self.seconds if times else None

    def race(
        self,
        name: str,
        call: Callable[..., Any],
        is_right: Callable[[Any], bool],
        *,
        warm: bool = True,
        limit: float | None = None,
    ) -> None:
        """Time a peer. With a limit, `call` takes a `Deadline`. A wrong answer is not a time."""
        start = time.perf_counter()
        try:
            limited = call if limit is None else lambda: call(Deadline(limit))
            seconds, result = best_time(limited, warm=warm)
        except OutOfTime:
            self.peers[name] = limit or time.perf_counter() - start
            self.stopped.append(name)
            return
        if is_right(result):
            self.peers[name] = seconds
        else:
            self.note = f"{self.note}; {name} missed the accuracy".removeprefix("; ")


def best_time(
    call: Callable[[], Any], *, warm: bool = True, budget: float = 0.15
) -> tuple[float, Any]:
    """The least time over the calls that fit a small budget, and the result.

    With `warm` there are two calls, four short ones, or one very long one: the first pay for
    compilation, and for memory that the system has not handed out before.
    """
    time.sleep(PAUSE)
    best, spent, calls = math.inf, 0.0, 0
    while calls <= (3 * warm if best < 1 else warm and best < 20) or spent < budget:
        result = None  # so that the next call can take its memory
        start = time.perf_counter()
        result = call()
        elapsed = time.perf_counter() - start
        best, spent, calls = min(best, elapsed), spent + elapsed * (calls >= warm), calls + 1
    return best, result


def _duration(seconds: float) -> str:
    unit, factor = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{float(f'{seconds * factor:.3g}'):g} {unit}"


def table(rows: dict[str, Row], targets: dict[str, list[str]]) -> str:
    """Markdown, with a ratio against the fastest of each target's peers, and its geometric mean."""
    peers = list(dict.fromkeys(name for row in rows.values() for name in row.peers))
    lines = [["Case", "mfree", *peers, *targets, "Note"], ["---"] * (len(peers) + len(targets) + 3)]
    for name, row in rows.items():
        shown = str if row.is_count else _duration
        times = [
            "≥ " * (p in row.stopped) + shown(row.peers[p]) if p in row.peers else "" for p in peers
        ]
        ratios = [
            f"{r:.{1 + row.is_count}f}×" if (r := row.ratio(names)) else ""
            for names in targets.values()
        ]
        lines.append([name, shown(row.seconds), *times, *ratios, row.note])
    summary = []
    for names in targets.values():
        ratios = [r for row in rows.values() if (r := row.ratio(names))]
        mean = math.exp(sum(map(math.log, ratios)) / len(ratios)) if ratios else None
        summary.append(f"**{mean:.1f}×** ({min(ratios):.1f}×)" if mean else "")
    if targets:
        lines.append(["**Geometric mean** (least)", *[""] * (len(peers) + 1), *summary, ""])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
