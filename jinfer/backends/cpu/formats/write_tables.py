"""Writes the `gguf` package's value tables and codebooks as a C++ header, at the path given. The build runs this."""

import sys
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from gguf import quants


def array(kind: str, name: str, values: Iterable[int], size: int) -> str:
    return f"static constexpr {kind} {name}[{size}] = {{{', '.join(map(str, values))}}};"


def value_table(name: str) -> list[str]:
    return [array("int", "kValues", getattr(quants, name).kvalues, 16)]


def codebook(name: str) -> list[str]:
    """Packs a codebook. An entry is a run of fields in 16 bits, the first lowest, and f means kUnit * kValues[f]."""
    source = getattr(quants, name)
    source.init_grid()
    size, run = source.grid_shape
    values, fields = np.unique(source.grid.astype(int), return_inverse=True)
    entries = (fields.reshape(size, run) << np.arange(0, 16, 16 // run)).sum(axis=1)
    unit = np.gcd.reduce(values)
    return [
        f"static constexpr int kSize = {size}, kRun = {run}, kUnit = {unit};",
        array("int", "kValues", values // unit, 8),
        "alignas(64) " + array("uint16_t", "kEntries", entries, size + 1),  # one more, as some levels read two at once
    ]


def header() -> str:
    tables = {name: value_table(name) for name in ("MXFP4", "IQ4_NL")}
    tables |= {name: codebook(name) for name in ("IQ3_XXS", "IQ3_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ1_S")}
    lines = ["#pragma once", "#include <cstdint>", "namespace jinfer { namespace { namespace tables {"]
    for name, members in tables.items():
        lines += [f"struct {name} {{", *members, "};"]
    return "\n".join([*lines, "}}}", ""])


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(header())
