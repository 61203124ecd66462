"""Imports point down only, in the order that docs/architecture.md lists the layers."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_imports_point_down():
    table = re.findall(
        r"^\| (`\w+/`.*?) \|", (ROOT / "docs/architecture.md").read_text("utf-8"), re.M
    )
    depths = {name: depth for depth, row in enumerate(table) for name in re.findall(r"`(\w+)", row)}
    upward = []
    for path in (ROOT / "mfree").glob("*/**/*.py"):
        own = path.relative_to(ROOT / "mfree").parts[0]
        for other in re.findall(r"^ *(?:from|import) mfree\.?(\w*)", path.read_text("utf-8"), re.M):
            # The package itself is above all but the adapters.
            if other != own and depths[own] and depths.get(other, 0) <= depths[own]:
                upward.append((path.name, other))
    assert upward == []
