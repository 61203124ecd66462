"""A small filter applied directly to a padded array."""

from typing import Any

from mfree.backends.cpu import jit
from mfree.backends.cpu.pointers import at
from mfree.backends.cpu.simd import load, store, width, zero_registers


@jit.inline
def _line(zero: Any, source: Any, offsets: Any, taps: Any, count: int, out: Any, size: int) -> None:
    for start in range(0, size, width(zero)):
        left = min(start, size - width(zero))
        total = zero
        for t in range(count):
            total += taps[t] * load(zero, at(source, offsets[t] + left))
        store(total, at(out, left))


@jit.helper
def _piece(source: Any, offsets: Any, taps: Any, count: int, out: Any, size: int) -> None:
    if size >= width(zero_registers(out, 8)):
        _line(zero_registers(out, 8), source, offsets, taps, count, out, size)
    elif size >= width(zero_registers(out, 1)):
        _line(zero_registers(out, 1), source, offsets, taps, count, out, size)
    else:
        for j in range(size):
            out[j] = 0
            for t in range(count):
                out[j] += taps[t] * source[offsets[t] + j]


@jit.parallel
def correlate(
    worker: int, workers: int, padded: Any, starts: Any, offsets: Any, taps: Any, out: Any
) -> None:
    """out[i, j] = Σₜ taps[t] · padded[starts[i] + offsets[t] + j], with `padded` flat."""
    lines, length = out.shape
    first, last = jit.share(lines * length, worker, workers)
    for line in range(first // length, (last + length - 1) // length):
        left, right = max(first - line * length, 0), min(last - line * length, length)
        source, target = at(padded, starts[line] + left), at(out, line * length + left)
        _piece(source, at(offsets, 0), at(taps, 0), taps.size, target, right - left)
