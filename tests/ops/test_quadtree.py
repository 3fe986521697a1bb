import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdeform as jd
from jaxdeform._core import sharding
from tests.support import cases, oracle
from tests.support.harness import assert_close, check, native_calls


@pytest.mark.parametrize("siblings", [1, 3, 8])
@pytest.mark.parametrize("build", [cases.score, cases.gather, cases.SAMPLERS["own_indices"]])
def test_sibling_counts(build, siblings, implementation):
    check(build(siblings=siblings), implementation)


def test_the_score_takes_numpys_float64_beside_a_jax_array():
    case = cases.score()
    query, key, index = case.operands
    assert_close(jd.quadtree_score(np.float64(query), jax.device_put(key), index), case.expected[0])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint32, np.int64, np.uint64])
@pytest.mark.parametrize("build", [cases.score, cases.gather])
def test_indices_of_any_type(build, dtype, implementation, x64):
    case = build()
    check(case.put(2, case.operands[2].astype(dtype)), implementation)


@pytest.mark.parametrize("wide", [False, True])
def test_an_index_of_two_to_the_32_is_out_of_range(wide, implementation):
    score, value, index = cases.gather().operands
    with jax.enable_x64(wide):
        index = np.full(index.shape, 2**32, np.int64)
        index = jnp.asarray(index) if wide else index
        assert not jd.quadtree_aggregate(score, value, index, implementation=implementation).any()


def test_padding_scores_zero_against_an_infinite_query(implementation):
    query, key, index = cases.score().operands
    result = jd.quadtree_score(
        np.full_like(query, np.inf), key, index, implementation=implementation
    )
    assert not np.moveaxis(result, 2, -1)[index < 0].any()


def test_query_and_key_promote_together(implementation):
    case = cases.score()
    query = case.operands[0].astype(jnp.bfloat16)
    result = jd.quadtree_score(query, *case.operands[1:], implementation=implementation)
    assert result.dtype == np.float32
    assert_close(result, case.put(0, query.astype(np.float32)).expected[0])


def pyramids(levels=3, batch=(2,), dtype=np.float32):
    rng = np.random.default_rng(0)
    return [
        [rng.normal(size=(*batch, y << i, x << i, 2, d)).astype(dtype) for i in range(levels)]
        for y, x, d in ((1, 2, 8), (2, 3, 8), (2, 3, 5))
    ]


def expected_attention(inputs, top_k, variant, weights):
    wide = jax.tree.map(lambda x: x.astype(np.float64), inputs)
    examples = [jax.tree.map(lambda x, i=i: x[i], wide) for i in range(len(wide[0][0]))]
    return np.stack([oracle.quadtree_attention(*one, top_k, variant, weights) for one in examples])


@pytest.mark.matrix
@pytest.mark.parametrize("variant", ["A", "B"])
@pytest.mark.parametrize("top_k", [(3, 5), (99, 99), (1,), ()], ids=str)
def test_attention_matches_the_per_pixel_oracle(top_k, variant, implementation):
    inputs = pyramids(len(top_k) + 1)
    attend = functools.partial(
        jd.quadtree_attention, top_k=top_k, variant=variant, implementation=implementation
    )
    calls = native_calls(jax.jit(attend).lower(*inputs).compile().as_text())
    assert len(calls) == (2 * len(top_k) if implementation == "native" else 0)
    weights = [1 / len(inputs[0])] * len(inputs[0])
    assert_close(attend(*inputs), expected_attention(inputs, top_k, variant, weights))


def test_an_entry_of_top_k_for_the_last_level_is_ignored():
    inputs = pyramids()
    expected = expected_attention(inputs, (3, 5), "B", [1 / 3] * 3)
    assert_close(jd.quadtree_attention(*inputs, [3, 5, 1]), expected)


def test_attention_in_bfloat16_with_level_weights(implementation):
    inputs, weights = pyramids(dtype=jnp.bfloat16), [0.5, -1, 2]
    result = jd.quadtree_attention(*inputs, 2, level_weights=weights, implementation=implementation)
    assert result.dtype == jnp.bfloat16
    assert_close(result, expected_attention(inputs, (2, 2), "B", weights))


@pytest.mark.matrix
@pytest.mark.parametrize("variant", ["A", "B"])
@pytest.mark.parametrize("partitioned", [False, True])
def test_ties_go_to_the_lower_slot(partitioned, variant, implementation, patch):
    patch(sharding, "may_be_partitioned", lambda: partitioned)
    queries, keys, values = pyramids()
    inputs = [[np.zeros_like(x) for x in queries], keys, values]
    result = jd.quadtree_attention(*inputs, 3, variant=variant, implementation=implementation)
    assert_close(result, expected_attention(inputs, (3, 3), variant, [1 / 3] * 3))


def test_the_weights_of_variant_a_sum_to_one(implementation):
    queries, keys, values = pyramids()
    ones = [np.ones_like(x) for x in values]
    result = jd.quadtree_attention(
        queries, keys, ones, 2, variant="A", implementation=implementation
    )
    assert_close(result, np.ones(result.shape))


@pytest.mark.matrix
@pytest.mark.parametrize("variant", ["A", "B"])
def test_attention_gradients_match_the_oracles_differences(variant, implementation, x64):
    inputs, rng = pyramids(batch=(1,), dtype=np.float64), np.random.default_rng(1)
    cotangent = rng.normal(size=(1, 4, 8, 2, 5))

    def loss(levels):
        return (
            jd.quadtree_attention(*levels, 2, variant=variant, implementation=implementation)
            * cotangent
        ).sum()

    gradients = jax.jit(jax.grad(loss))(inputs)
    for part, level in np.ndindex(3, 3):
        step, sides = 1e-6 * rng.normal(size=inputs[part][level].shape), []
        for sign in 1, -1:
            moved = [list(pyramid) for pyramid in inputs]
            moved[part][level] = moved[part][level] + sign * step
            sides.append(
                (expected_attention(moved, (2, 2), variant, [1 / 3] * 3) * cotangent).sum()
            )
        np.testing.assert_allclose(
            (gradients[part][level] * step).sum(), (sides[0] - sides[1]) / 2, rtol=1e-5
        )


def test_attention_on_an_empty_batch(implementation):
    result = jd.quadtree_attention(*pyramids(batch=(0,)), 2, implementation=implementation)
    assert result.shape == (0, 4, 8, 2, 5)
