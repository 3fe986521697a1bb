"""Random shapes, dtypes, options and hostile coordinates, against the oracle.

JAXDEFORM_EXAMPLES sets the number of examples for each op, and then draws new ones on every run.
"""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from tests.support import cases
from tests.support.harness import check

EXAMPLES = os.environ.get("JAXDEFORM_EXAMPLES")
HOSTILE_FLOATS = [np.nan, np.inf, -np.inf, 1e30, -1e30, 2.0**31, -(2.0**31)]
HOSTILE_INTEGERS = [-1, -(2**31), 2**31 - 1, 2**30]


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


common = {"batch": st.sampled_from([(), (1,), (3,), (2, 2)]), "seed": st.integers(0, 999)}
rows = {
    **common,
    "heads": st.integers(1, 5),
    "channels": st.integers(1, 20) | st.sampled_from([32, 40, 72, 96, 136, 200]),
}
ranks = st.sampled_from([1, 2, 2, 3])


def sides(rank, low, high):
    return st.tuples(*[st.integers(low, high)] * rank)


def window(rank):
    return {
        **rows,
        "image": sides(rank, 5, 9 if rank < 3 else 6),
        "window": sides(rank, 1, 3 if rank < 3 else 2),
        "strides": sides(rank, 1, 3),
        "dilation": sides(rank, 1, 2),
        "padding": st.sampled_from(["SAME", "VALID"]) | st.tuples(*[pairs(0, 3)] * rank),
    }


indexed = {
    **rows,
    **{name: st.integers(1, 12) for name in ("queries", "siblings", "samples", "keys")},
}


@st.composite
def attention(draw, rule, fused=False):
    shapes = tuple(draw(st.lists(sides(draw(ranks), 1, 9), min_size=1, max_size=4)))
    points = st.integers(1, 9)
    if rule != "geometric":
        points |= st.tuples(*[st.integers(1, 5)] * len(shapes))
    options = {
        **rows,
        "queries": st.integers(1, 40),
        "points": points,
        "masked": st.booleans(),
        "traced": st.booleans(),
        "gap": st.integers(0, 2),
        "integers": st.booleans() if rule == "geometric" else st.just(False),
    }
    if fused:
        options["references"] = st.sampled_from(["point", "points", "box", "boxes"])
    return cases.attention(rule=rule, shapes=shapes, **draw(st.fixed_dictionaries(options)))


@st.composite
def conv(draw):
    options = draw(st.fixed_dictionaries({**window(draw(ranks)), "modulated": st.booleans()}))
    total = options["heads"] * options["channels"]
    groups = draw(st.sampled_from([n for n in range(1, total + 1) if total % n == 0]))
    return cases.conv(
        groups=groups, features=groups * draw(st.integers(1, 1 + 40 // groups)), **options
    )


@st.composite
def prelu(draw):
    axes = tuple(draw(st.lists(st.integers(1, 40), min_size=1, max_size=3)))
    options = {
        **common,
        "axis": st.integers(-len(axes), -1),
        "slope": st.sampled_from([None, (), (1,)]),
    }
    return cases.prelu(axes=axes, **draw(st.fixed_dictionaries(options)))


STRATEGIES = {
    **{rule: attention(rule) for rule in ("bilinear", "discrete", "geometric")},
    "fused": st.one_of(attention(rule, fused=True) for rule in ("bilinear", "discrete")),
    "aggregate": ranks.flatmap(
        lambda rank: st.builds(
            cases.aggregate,
            scale=st.sampled_from([1.0, 0.5, 2.0]),
            softmax=st.booleans(),
            **window(rank),
        )
    ),
    "sample": st.builds(
        cases.sample,
        image=ranks.flatmap(lambda rank: sides(rank, 1, 9)),
        points=st.lists(st.integers(1, 13), max_size=2).map(tuple),
        channels=rows["channels"],
        method=st.sampled_from(["nearest", "linear", "cubic"]),
        padding=st.sampled_from(["zeros", "border", "reflect", "mirror"]),
        reach=st.sampled_from([1, 3, 30]),
        **common,
    ),
    "conv": conv(),
    "score": st.builds(cases.score, **indexed),
    "gather": st.builds(cases.gather, shared=st.booleans(), **indexed),
    "prelu": prelu(),
}


@pytest.mark.parametrize("name", STRATEGIES)
@settings(
    max_examples=int(EXAMPLES or 4),
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.data())
def test_matches_oracle(name, implementation, data):
    case = data.draw(STRATEGIES[name])
    if case.coordinates is not None:
        coordinates = case.operands[case.coordinates].copy()
        hostile = HOSTILE_FLOATS if case.coordinates in case.floats else HOSTILE_INTEGERS
        if case.op == "sample" and case.function.keywords["padding"] in ("reflect", "mirror"):
            hostile = [np.nan]  # The others have no place in a periodic image.
        for value in data.draw(st.lists(st.sampled_from(hostile), max_size=4)):
            coordinates.flat[data.draw(st.integers(0, coordinates.size - 1))] = value
        case = case.put(case.coordinates, coordinates)
    dtypes = st.sampled_from([np.float32, jnp.bfloat16, np.float16, np.float64])
    case = case.astype(data.draw(dtypes), data.draw(dtypes), np.float64)
    with jax.enable_x64(True):
        # A result of a few numbers may be all cancellation, which has no relative accuracy.
        assume(
            all(np.sum(np.abs(x) > 0) not in range(1, 4) for x in jax.tree.leaves(case.expected))
        )
        deterministic = implementation == "native" and data.draw(st.booleans())
        counts = data.draw(st.lists(st.integers(2, 64), min_size=2, max_size=2))
        check(case, implementation, deterministic_grad=deterministic, thread_counts=counts)
