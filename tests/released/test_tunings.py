"""Saved tunings must still load, and still find their passes.

`tuning1.json` chooses the XLA form for each pass of each of its ops. `tuning2.json` adds the later
ops, and has native plans that differ from the defaults. Both are for a CPU, and never change.
"""

import json
from pathlib import Path

import jax
import pytest

import jaxdeform as jd
from tests.support import cases
from tests.support.harness import assert_follows, both_passes, push_forward

STORED = Path(__file__).with_name("tuning1.json")
CASES = {
    "attention": lambda: cases.attention(masked=True),
    "traced_table": lambda: cases.attention(traced=True, rule="discrete", points=(2, 3)),
    "fused": cases.fused,
    "aggregate": lambda: cases.aggregate(softmax=True, strides=(2, 1), scale=1.5),
    "conv": lambda: cases.conv(groups=2, features=6),
    **{name: getattr(cases, name) for name in ("geometric", "score", "gather", "sample", "prelu")},
}

# In the order of `tuning2.json`, which has three passes of each.
LATER_CASES = [
    *(cases.SAMPLERS[name] for name in ("splat", "local_correlation", "roi_align")),
    cases.SAMPLERS["sample_bspline"],
    lambda: cases.sample(channels=3),
    cases.SAMPLERS["deform_attention"],
    cases.conv,
]


def all_passes(case):
    _, tangent = push_forward(case)(case.tangents, *case.operands)
    return both_passes(case)(case.cotangent, *case.operands), tangent


@pytest.mark.parametrize("name", CASES)
def test_a_stored_tuning_still_applies(name):
    case = CASES[name]()
    with jax.default_device("cpu"), jd.Tuning.load(STORED):
        plans = jd.explain(lambda: all_passes(case))
    assert [plan.kernel for plan in plans] == ["xla"] * 3


@pytest.mark.cpu
@pytest.mark.parametrize("index", range(len(LATER_CASES)))
def test_stored_native_plans_are_still_followed(index):
    path, case = STORED.with_name("tuning2.json"), LATER_CASES[index]()
    entries = json.loads(path.read_text())["plans"][3 * index : 3 * index + 3]
    with jd.Tuning.load(path):
        plans = jd.explain(lambda: all_passes(case))
    for plan, entry in zip(plans, entries, strict=True):
        words = "kernel=xla" if entry["plan"] == "xla" else entry["plan"]
        assert_follows({"kernel": plan.kernel, **plan.settings}, words)
