"""The most that a pass may cost for each (query, head), over all of its kernels."""

from collections.abc import Iterator, Mapping

_FORWARD = {"instructions": 260, "registers": 64, "spilled_bytes": 0}
_BACKWARD = {"instructions": 800, "atomic_sectors": 56}

BUDGETS: dict[tuple[str, str], dict[str, float]] = {
    ("attention-encoder float32", "forward"): {**_FORWARD, "l2_sectors": 68},
    ("attention-encoder bfloat16", "forward"): {**_FORWARD},
    ("attention-encoder float32", "backward"): {**_BACKWARD},
    ("attention-encoder bfloat16", "backward"): {**_BACKWARD},
}


def overruns(row: str, name: str, figures: Mapping[str, float]) -> Iterator[str]:
    for figure, budget in BUDGETS.get((row, name), {}).items():
        if not figures[figure] <= budget:
            yield f"{row}, {name}: {figures[figure]:.1f} {figure}, over the budget of {budget}"
