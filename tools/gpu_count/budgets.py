"""The most that a pass may cost for each (query, head), over all of its kernels."""

from collections.abc import Iterator, Mapping

Figures = Mapping[tuple[str, str], Mapping[str, float]]  # By row and pass, and then by column.

_FORWARD = {"instructions": 260, "registers": 64, "spilled_bytes": 0, "wavefronts": 76}
_BACKWARD = {"instructions": 800, "atomic_sectors": 56, "spilled_bytes": 0, "wavefronts": 130}

BUDGETS: Figures = {
    ("attention-encoder float32", "forward"): {**_FORWARD, "l2_sectors": 68},
    ("attention-encoder bfloat16", "forward"): _FORWARD,
    ("attention-encoder float32", "backward"): _BACKWARD,
    ("attention-encoder bfloat16", "backward"): _BACKWARD,
    ("attention-decoder bfloat16", "backward"): {"instructions": 1400, "launches": 2},
    ("fused-encoder bfloat16", "forward"): {"instructions": 305, "spilled_bytes": 0},
    ("fused-encoder bfloat16", "backward"): {"instructions": 900, "spilled_bytes": 0},
}

# Rows that may cost, in either pass, at most RATIO times as much as another does.
RATIO = 1.2
BASELINES = {
    "attention-traced float32": "attention-encoder float32",
    "attention-encoder float32 sharded": "attention-encoder float32",
    "sample-image float32": "sample-image float32, yardstick",
    "sample-image float32 D=1": "sample-image float32 D=1, yardstick",
}
ROWS = {row for row, _ in BUDGETS} | set(BASELINES)


def overruns(figures: Figures) -> Iterator[str]:
    for (row, name), counts in figures.items():
        limits = dict(BUDGETS.get((row, name), {}))
        if baseline := figures.get((BASELINES.get(row, ""), name)):
            limits |= {x: RATIO * baseline[x] for x in ("instructions", "atomic_sectors")}
        for column, limit in limits.items():
            if not counts[column] <= limit:
                yield f"{row}, {name}: {counts[column]:.1f} {column}, over its {limit:.1f}"
