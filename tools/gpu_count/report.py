"""Counts for each (query, head), as rows of a Markdown table or beside a kernel's listing."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from tools.gpu_count.machine import Counts, Run

HEADER = (
    "| workload | pass | instructions | registers | spilled bytes | wavefronts | load sectors "
    "| after L1 | store sectors | atomic sectors |\n|---|---|" + "--:|" * 8
)


@dataclasses.dataclass(frozen=True)
class Tally:
    """Some launches, and the (query, head) pairs that they served."""

    runs: Sequence[Run]
    pairs: int

    @property
    def figures(self) -> dict[str, float]:
        counts = Counts(*sum(run.by_line.sum(0) for run in self.runs) / self.pairs)
        return {
            **counts._asdict(),
            "launches": len(self.runs),
            "registers": max(run.kernel.registers for run in self.runs),
            "spilled_bytes": max(run.kernel.stack_bytes for run in self.runs),
        }

    def row(self, workload: str, name: str) -> str:
        columns = (
            *("instructions", "registers", "spilled_bytes", "wavefronts"),
            *("load_sectors", "l2_sectors", "store_sectors", "atomic_sectors"),
        )
        cells = [f"{self.figures[column]:.1f}".removesuffix(".0") for column in columns]
        return f"| {' | '.join([workload, name, *cells])} |"

    def kernel_rows(self) -> Iterator[str]:
        for run in self.runs:
            about = (
                f"{run.blocks} blocks, {run.shared_bytes} B shared, {run.resident_warps} warps/SM"
            )
            yield Tally([run], self.pairs).row(f"`{run.kernel.title}`", about)

    def listings(self) -> Iterator[str]:
        """Each line that ran, and then the instructions by opcode and by line of source."""
        for run in self.runs:
            yield f"\n{run.kernel.title}\n  instr  waves  loads     L2 stores atomic"
            by_opcode, by_source = collections.Counter[str](), collections.Counter[str]()
            for at, line in enumerate(run.kernel.lines):
                if np.any(counts := run.by_line[at, :-1] / self.pairs):
                    cells = "".join(f"{x:7.2f}" if x else " " * 7 for x in counts)
                    yield f"{cells}  {16 * at:04x}  {line.text:<70} {line.source}".rstrip()
                    opcode = line.text.split()[line.text.startswith("@")].partition(".")[0]
                    by_opcode[opcode] += counts[0]
                    by_source[line.source] += counts[0]
            for totals in by_opcode, by_source:
                yield ", ".join(f"{name} {x:.1f}" for name, x in totals.most_common(40) if name)
