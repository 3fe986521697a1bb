"""Saved tunings must still load, and still find their passes.

`tuning1.json` chooses the XLA form for each pass of each op on a CPU. It never changes.
"""

from pathlib import Path

import jax
import pytest

import jaxdeform as jd
from tests.support import cases
from tests.support.harness import both_passes, push_forward

STORED = Path(__file__).with_name("tuning1.json")
CASES = {
    "attention": lambda: cases.attention(masked=True),
    "traced_table": lambda: cases.attention(traced=True, rule="discrete", points=(2, 3)),
    "fused": cases.fused,
    "aggregate": lambda: cases.aggregate(softmax=True, strides=(2, 1), scale=1.5),
    "conv": lambda: cases.conv(groups=2, features=6),
    **{name: getattr(cases, name) for name in ("geometric", "score", "gather", "sample", "prelu")},
}


def all_passes(case):
    _, tangent = push_forward(case)(case.tangents, *case.operands)
    return both_passes(case)(case.cotangent, *case.operands), tangent


@pytest.mark.parametrize("name", CASES)
def test_a_stored_tuning_still_applies(name):
    case = CASES[name]()
    with jax.default_device("cpu"), jd.Tuning.load(STORED):
        plans = jd.explain(lambda: all_passes(case))
    assert [plan.kernel for plan in plans] == ["xla"] * 3
