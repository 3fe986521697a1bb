import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdeform as jd
from tests.support import cases
from tests.support.harness import assert_close, check, evaluate

LEVELS = ((5, 7), (3, 2), (1, 4))


@pytest.mark.parametrize("rule", ["bilinear", "discrete"])
@pytest.mark.parametrize("points", [(3, 6, 3), (2, 0, 1)], ids=str)
def test_points_per_level(points, rule, implementation):
    check(cases.attention(rule=rule, shapes=LEVELS, points=points), implementation)


@pytest.mark.parametrize("rule", ["bilinear", "geometric"])
@pytest.mark.parametrize(("gap", "traced"), [(3, False), (3, True), (0, True)])
def test_level_tables(gap, traced, rule, implementation):
    check(
        cases.attention(rule=rule, shapes=LEVELS, gap=gap, traced=traced, masked=True),
        implementation,
    )


WIDE = {
    "plain": {},
    "masked": {"masked": True, "traced": True},
    "reversed_with_gaps": {"gap": 3},
    "in_parts": {"batch": (1,), "heads": 1, "points": 8},
    "geometric": {"rule": "geometric"},
}


@pytest.mark.parametrize("variant", WIDE)
def test_an_encoder_on_wide_levels(variant):
    """With a query for each key, the CPU takes wide levels in strips. The last is narrow."""
    options = {"batch": (2,), "heads": 2, "channels": 128, "points": 4} | WIDE[variant]
    shapes = (3, 37), (2, 5), (2, 23)
    keys = 167 + 4 * options.get("gap", 0)
    check(cases.attention(shapes=shapes, queries=keys, **options), "native")


def test_values_and_slopes_along_a_row(implementation):
    x = np.array([-1.5, -1, -0.5, 0, 1, 2.5, 3, 3.5, 4], np.float32)
    locations = np.stack([(x + 0.5) / 4, np.full(9, 0.5, np.float32)], -1).reshape(9, 1, 1, 1, 2)
    case = cases.attention((), shapes=((1, 4),), queries=9, heads=1, channels=1, points=1)
    case = case.put(0, np.float32([10, 30, 70, 150]).reshape(4, 1, 1)).put(1, locations)
    case = case.put(2, np.ones((9, 1, 1, 1), np.float32))
    for _, result, gradients in evaluate(
        case, implementation, cotangent=np.ones_like(case.cotangent)
    ):
        assert result.ravel().tolist() == [0, 0, 5, 10, 30, 110, 150, 75, 0]
        assert (gradients[1][..., 0].ravel() / 4).tolist() == [0, 10, 10, 20, 40, 80, -150, -150, 0]


def test_discrete_ties_round_as_unfused_float32(implementation):
    width = 167
    x = ((np.arange(width, dtype=np.float32) + 0.5) / np.float32(width)).astype(np.float32)
    locations = np.stack([x, np.zeros_like(x)], -1).reshape(width, 1, 1, 1, 2)
    value = np.arange(width, dtype=np.float32).reshape(width, 1, 1)
    result = jd.deform_attention(
        value, [(1, width)], locations, np.ones((width, 1, 1, 1), np.float32),
        method="discrete", implementation=implementation,
    )  # fmt: skip
    expected = np.minimum(np.trunc(x * np.float32(width) + np.float32(0.5)), width - 1)
    np.testing.assert_array_equal(result.ravel(), expected)


def test_one_compiled_step_serves_two_tables(implementation):
    @jax.jit
    def step(value, shapes, locations, weights):
        return jd.deform_attention(value, shapes, locations, weights, implementation=implementation)

    for shapes in ((5, 7), (3, 2)), ((4, 3), (2, 6)):
        case = cases.attention(shapes=shapes)
        value, locations, weights = case.operands
        padded = np.pad(
            value, [(0, 0), (0, 50 - value.shape[1]), (0, 0), (0, 0)], constant_values=np.inf
        )
        assert_close(step(padded, np.array(shapes), locations, weights), case.expected[0])
    assert step._cache_size() == 1


@pytest.mark.parametrize("rule", ["bilinear", "discrete", "geometric"])
def test_a_broken_traced_table_gives_nan(rule, implementation, x64):
    case = cases.attention(rule=rule, masked=True, integers=rule == "geometric")
    value, locations, weights, mask = case.operands
    op = functools.partial(jd.deform_attention, method=rule)
    op = jd.geometric_kernel_attention if rule == "geometric" else op

    @jax.jit
    def run(shapes, starts):
        options = {
            "level_start_index": starts,
            "query_mask": mask,
            "implementation": implementation,
        }
        result, pull_back = jax.vjp(lambda v: op(v, shapes, locations, weights, **options), value)
        return result, pull_back(jnp.ones_like(result))

    assert_close(run(np.array([(5, 7), (3, 2)]), np.array([0, 35]))[0], case.expected[0])
    for shapes, starts in [
        ([(5, 7), (3, 3)], [0, 35]),
        ([(5, 7), (3, 2)], [0, 34]),
        ([(5, 7), (3, 2)], [3, 3]),
        ([(5, 7), (3, 2)], [-1, 35]),
        ([(5, 7), (0, 2)], [0, 35]),
        ([(-5, -7), (3, 2)], [0, 35]),
        ([(2**16, 2**16), (3, 2)], [0, 35]),
        ([(5, 7), (3, 2)], [0, 2**31 - 1]),
        ([(5, 7), (3, 2)], [2**32, 35]),
        ([(2**32 + 5, 7), (3, 2)], [0, 35]),
    ]:
        assert np.isnan(run(np.array(shapes), np.array(starts))[0]).all(), (shapes, starts)


def test_16_bit_locations_warn_and_name_the_fix():
    case = cases.attention().astype(jnp.bfloat16, coordinates=jnp.bfloat16)
    with pytest.warns(UserWarning, match="Compute them in float32"):
        case.function(*case.operands)


def test_backward_alone_with_int64_tables(implementation, x64):
    """The call of hipDNN's sample."""
    case = cases.attention(shapes=((8, 8), (4, 4)), queries=32, heads=2, channels=32, points=2)
    shapes, starts = jnp.array([(8, 8), (4, 4)], jnp.int64), jnp.array([0, 64], jnp.int64)

    @jax.jit
    def backward(cotangent, shapes, starts, *operands):
        def attend(value, locations, weights):
            return jd.compat.ms_deform_attn(
                value, shapes, starts, locations, weights, implementation=implementation
            )

        return jax.vjp(attend, *operands)[1](cotangent)

    gradients = backward(case.cotangent.reshape(2, 32, 64), shapes, starts, *case.operands)
    for i, gradient in enumerate(gradients):
        assert_close(gradient, case.expected[1][i])


@pytest.mark.parametrize("rule", ["bilinear", "geometric"])
def test_enough_queries_that_no_team_splits(rule):
    """On a GPU this also takes more blocks than a 16-bit grid holds."""
    copies = 2_100_000 if jax.default_backend() == "gpu" else 2_400
    case = cases.attention((), rule=rule, queries=7, heads=1, channels=32, points=5)
    value, locations, weights = case.operands
    tiled = (np.tile(x, (copies, *[1] * (x.ndim - 1))) for x in (locations, weights))
    result = case.function(value, *tiled, implementation="native").reshape(copies, 7, 1, 32)
    assert (result == result[0]).all()
    assert_close(result[-1], case.expected[0])
