"""Counts what the sm_90 machine code of a CUDA build does for each (query, head)."""

import argparse
import re
import sys
from pathlib import Path

import jax

from tools.gpu_count import budgets, device, report

PASSES = ("forward", "backward", "reproducible", "atomic", "merged", "banded", "sorted")
PASSES_HELP = "by default the first two; the last four are backward with that scatter forced"


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="gpu-count", description=__doc__)
    add = parser.add_argument
    add("build", type=Path, help="a CUDA build folder, of this checkout or another")
    add("--rows", default="", help="a pattern for the workloads, such as 'encoder float32$'")
    add("--passes", nargs="+", choices=PASSES, default=PASSES[:2], help=PASSES_HELP)
    add("--only", choices=["counts", "values"], help="leave the other out")
    add("--budgets", action="store_true", help="count the rows that have budgets, and hold them")
    add("--kernels", action="store_true", help="print a row for each kernel too")
    add("--listing", action="store_true", help="print the counts beside each instruction")
    add("--sms", type=int, default=6, help="how many of the 132 multiprocessors to run for counts")
    return parser.parse_args()


def main() -> bool:
    options = parse()
    jax.config.update("jax_num_cpu_devices", 2)  # For sharded queries.
    gpu = device.install(options.build)
    from tools.gpu_count import passes, rows, yardstick  # These import jaxdeform.

    chosen = {label: row for label, row in rows.ROWS.items() if re.search(options.rows, label)}
    if options.budgets:
        chosen = {label: row for label, row in chosen.items() if label in budgets.ROWS}
    if not chosen:
        sys.exit(f"--rows matches none of: {', '.join(rows.ROWS)}")
    faults, checked, counted, figures = [], set(), set(), {}
    if options.only != "values":
        print(report.HEADER)
    for label, row in chosen.items():
        if options.only != "counts":
            case = row.case()
            # The rule would choose another scatter for a small case than for the workload.
            for name in [*options.passes, *PASSES[3:6] * ("backward" in options.passes)]:
                try:
                    checked |= {run.kernel.title for run in passes.check(gpu, name, case)}
                except AssertionError as error:
                    faults.append(f"{label}, {name}: wrong values: {error}")
        if options.only != "values":
            workload = row.workload()
            for name in options.passes:
                runs = passes.count(gpu, name, workload, options.sms)
                counted |= {run.kernel.title for run in runs if run.blocks}
                tally = report.Tally(runs, row.pairs(workload))
                print(tally.row(label, name), flush=True)
                for line in (
                    *(tally.kernel_rows() if options.kernels else ()),
                    *(tally.listings() if options.listing else ()),
                ):
                    print(line)
                figures[label, name] = tally.figures
                if row.has_yardstick and name in PASSES[:2]:
                    tally = report.Tally([yardstick.count(name, workload)], tally.pairs)
                    print(tally.row(f"{label}, yardstick", name), flush=True)
                    figures[f"{label}, yardstick", name] = tally.figures
    if options.budgets:
        faults += budgets.overruns(figures)
    if options.only != "counts":
        faults += [f"no check of values passed on {title}" for title in sorted(counted - checked)]
        print(f"\n{len(checked)} kernels agree with the oracle.")
    print(*faults, sep="\n", file=sys.stderr)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
