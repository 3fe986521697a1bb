"""`use_plan` fixes any choice that `explain` shows, and no choice changes a result."""

import re

import jax
import numpy as np
import pytest

import jaxdeform as jd
from jaxdeform._core import choices
from tests.support import cases, harness
from tests.support.cases import OPS
from tests.support.harness import both_passes, plans_of
from tests.support.processes import ROOT

CASE = cases.attention(queries=300)
ON_GPU = harness.backend().is_gpu
SCATTERS, FOREIGN = (choices.CPU_SCATTERS, choices.GPU_SCATTERS)[:: -1 if ON_GPU else 1]


def settings_of(case):
    return [x.settings for x in jd.explain(both_passes(case), case.cotangent, *case.operands)]


@pytest.mark.parametrize("name", OPS)
def test_a_plans_settings_give_that_plan_again(name):
    case = OPS[name]()
    for i, settings in enumerate(settings_of(case)):
        assert settings
        with jd.use_plan(**settings):
            assert settings_of(case)[i] == settings


@pytest.mark.parametrize("scatter", SCATTERS)
def test_a_jitted_function_follows_it_only_inside(scatter):
    function, arguments = jax.jit(both_passes(CASE)), (CASE.cotangent, *CASE.operands)
    assert "hint" not in function.lower(*arguments).as_text()
    with jd.use_plan(scatter=scatter):
        assert f'hint = "scatter={scatter}"' in function.lower(*arguments).as_text()
        assert jd.explain(function, *arguments)[1].kernel == f"{scatter}_scatter"
    assert "hint" not in function.lower(*arguments).as_text()


def test_contexts_nest_choice_by_choice():
    case = cases.prelu(axes=(9, 5, 700), axis=-2)
    default = settings_of(case)[1]
    inner = jd.use_plan(part_rows=np.int32(3))  # Made outside, it still adds to the outer one.
    with inner, jd.use_plan(part_rows=2, part_length=64), inner:
        assert settings_of(case)[1] == default | {"part_rows": 3, "part_length": 64}
        with jd.use_plan(part_length=None):
            assert settings_of(case)[1] == default | {"part_rows": 3}


@pytest.mark.parametrize(
    ("name", "choice", "why"),
    [
        ("deform_attention", {"scatter": FOREIGN[0]}, "this is a [CG]PU"),
        ("deform_conv", {"tile": 7}, "multiple of 6|power of two"),
        ("deform_attention", {"bundle": 7} if ON_GPU else {"threads": 999}, "divide|pool has"),
        ("deform_attention", {"vector": 8} if ON_GPU else {"isa": "generic"}, "no such|lacks it"),
        ("prelu", {"part_rows": 10**6}, "loses precision"),
    ],
)
def test_a_pass_that_cannot_follow_keeps_its_own_choice_and_says_why(name, choice, why):
    case = OPS[name]()
    expected = settings_of(case)
    with jd.use_plan(**choice):
        assert settings_of(case) == expected
        assert re.search(
            f"no {choices.to_text(choice)}, since .*({why})", plans_of(case)[1]["note"]
        )


@pytest.mark.matrix
@pytest.mark.parametrize("axis", [-1, -2])
@pytest.mark.parametrize(("rows", "length"), [(1, 8), (3, 40), (8192, 16384)])
def test_any_parts_of_prelu(rows, length, axis):
    case = cases.prelu(axes=(11, 5, 77), axis=axis)
    with jd.use_plan(part_rows=rows, part_length=length):
        backward = settings_of(case)[1]
        assert backward["part_rows"] == rows and backward.get("part_length", length) == length
        harness.check(case, "native")


@pytest.mark.cpu
@pytest.mark.parametrize("parts", [1, 7, 300])
def test_any_parts_of_a_forward_pass(parts):
    with jd.use_plan(parts=parts):
        assert settings_of(CASE)[0]["parts"] == parts
        harness.check(CASE, "native", thread_counts=(1, 5))


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"tiles": 4}, "each keyword must be one of .* got tiles. Did you mean tile?"),
        ({"scatter": "fast"}, "scatter must be one of 'owned', "),
        ({"scatter": 1}, "scatter must be one of"),
        ({"vector": 3}, "vector must be 1, 4 or 8"),
        ({"fold": 2}, "fold must be one of False, True"),
        *(({"tile": x}, "tile must be a positive integer") for x in (0, -4, 4.0, True, "4", 2**31)),
    ],
    ids=str,
)
def test_an_unknown_name_or_value_raises(choice, message):
    with pytest.raises(ValueError, match=f"use_plan: {message}"):
        jd.use_plan(**choice)


def test_the_planners_and_the_manual_list_the_same_choices():
    in_source = re.findall(r'Choice<.*> \w+\{"(\w+)"', (ROOT / "kernels/choices.h").read_text())
    manual = (
        (ROOT / "docs/plans.md").read_text().partition("## The choices")[2].partition("\n## ")[0]
    )
    assert in_source == list(choices.VALUES)
    assert set(re.findall(r"^\| `(\w+)`", manual, re.MULTILINE)) == set(in_source)
