"""The fastest case that fits, as lines for a recipe."""

from collections.abc import Sequence
from typing import Any

import tomli_w

from flame.redaction import redact
from flame.tools.bench.results import CaseResult, GroupResult
from flame.tools.bench.sweep import swept_keys


def fastest_recipes(results: Sequence[GroupResult]) -> list[str]:
    """One for each shape that was swept, with the keys that the sweep sets."""
    recipes = []
    for shape in dict.fromkeys(result.shape for result in results):
        cases = [
            (row.tokens_per_s.median, result.ranks, row)
            for result in results
            for row in result.rows
            if result.shape == shape and row.settings and row.tokens_per_s
        ]
        if cases:
            speed, ranks, row = max(cases, key=lambda case: case[0])
            heading = (
                f"# {shape}: the fastest that fits, at {speed:,.0f} tokens/s on {ranks} rank(s)"
            )
            recipes.append(redact(f"{heading}\n{tomli_w.dumps(_sections(row, ranks))}"))
    return recipes


def _sections(row: CaseResult, ranks: int) -> dict[str, Any]:
    sections: dict[str, Any] = {}
    for key in swept_keys(row.settings or {}, ranks):
        *tables, name = key.split(".")
        source: Any = row.config
        target = sections
        for table in tables:
            source, target = source[table], target.setdefault(table, {})
        target[name] = "" if source[name] is None else source[name]  # The former unsets a key.
    return sections
