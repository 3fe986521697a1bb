"""What fusing adds to deformable attention: the references, and the softmax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jaxdeform as jd
from tests.support import cases, harness
from tests.support.harness import assert_close, check, evaluate

VALUE, REFERENCES, OFFSETS, LOGITS, MASK = range(5)
LEVELS = ((5, 7), (3, 2), (1, 4))
WITH_LOGITS = {"attention": cases.fused, "aggregate": cases.SAMPLERS["softmax_aggregate"]}


@pytest.mark.matrix
@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("points", [2, (3, 6, 3), (2, 0, 1)], ids=str)
@pytest.mark.parametrize("references", ["point", "points", "box", "boxes"])
def test_references_and_level_tables(references, points, traced, implementation):
    options = {"points": points, "traced": traced, "gap": 2, "masked": True, "scale": 0.75}
    case = cases.attention(references=references, shapes=LEVELS, **options)
    check(case, implementation)
    run = jax.jit(harness.push_forward(case, implementation=implementation))
    assert_close(run(case.tangents, *case.operands)[1], case.expected_tangent(case.tangents))


@pytest.mark.matrix
@pytest.mark.parametrize("points", [1, 3, 4, 7, 8, 9, 16, 17, 33, 150, 1100])
def test_the_softmax_of_any_number_of_samples(points):
    check(cases.fused(references="point", shapes=((5, 7),), points=points, queries=5), "native")


@pytest.mark.parametrize(
    ("levels", "op"), [(16, "fused_deform_attention"), (18, "deform_attention")]
)
def test_more_levels_than_the_kernels_know_take_the_unfused_op(levels, op):
    case = cases.fused(shapes=((2, 3), (3, 1)) * (levels // 2), points=1, masked=True)
    run = harness.both_passes(case, implementation="native")
    assert {plan.op for plan in jd.explain(run, case.cotangent, *case.operands)} == {op}
    harness.assert_matches_oracle(case, *jax.jit(run)(case.cotangent, *case.operands))


def test_it_equals_the_unfused_calls():
    case = cases.fused(shapes=LEVELS)
    value, references, offsets, logits = case.operands
    locations = jd.pyramid.sampling_locations(references, offsets, LEVELS)
    weights = jax.nn.softmax(logits, (-2, -1))
    assert_close(
        case.function(*case.operands), jd.deform_attention(value, LEVELS, locations, weights)
    )


@pytest.mark.parametrize("batch", [(), (1,)], ids=str)
def test_references_that_all_examples_share(batch, implementation):
    case = cases.fused((3,))
    shared = case.operands[REFERENCES][0]
    result, gradients = case.put(REFERENCES, np.stack([shared] * 3)).expected
    case = case.put(REFERENCES, shared.reshape(*batch, *shared.shape))
    for _, actual, actual_gradients in evaluate(case, implementation):
        assert_close(actual, result)
        assert_close(
            actual_gradients[REFERENCES], gradients[REFERENCES].sum(0, keepdims=bool(batch))
        )


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_the_gradient_of_shared_references_is_all_reduced_over_a_sharded_batch():
    case = cases.fused((4,))
    shared = case.operands[REFERENCES][0]
    expected = case.put(REFERENCES, np.stack([shared] * 4)).expected[1][REFERENCES].sum(0)
    with jax.set_mesh(jax.make_mesh((4,), ("batch",))):
        arguments = list(jax.device_put((case.cotangent, *case.operands), P("batch")))
        arguments[1 + REFERENCES] = jax.device_put(shared, P())
        compiled = jax.jit(harness.both_passes(case)).lower(*arguments).compile()
    assert harness.collectives(compiled.as_text()) == {"all-reduce"}
    assert_close(compiled(*arguments)[1][REFERENCES], expected)


def test_16_bit_offsets_and_logits_need_no_warning_but_references_do(implementation):
    case = cases.fused().astype(jnp.bfloat16, jnp.bfloat16)
    check(case.put(OFFSETS, case.operands[OFFSETS].astype(jnp.bfloat16)), implementation)
    with pytest.warns(UserWarning, match="reference_points in bfloat16"):
        jax.eval_shape(case.function, *case.astype(np.float32, None, jnp.bfloat16).operands)


@pytest.mark.parametrize("name", WITH_LOGITS)
def test_large_logits_do_not_overflow_and_minus_infinity_masks(name, implementation):
    case = WITH_LOGITS[name]()
    logits = case.operands[-1].copy()
    by_head = logits.reshape(-1, 6)
    by_head[0] += 1000
    by_head[1] -= 1000
    by_head[2], by_head[3, :5], by_head[4:, ::3] = 3e38, -3e38, -np.inf
    case = case.put(len(case.operands) - 1, logits)
    assert np.isfinite(case.expected[0]).all()
    for variant, result, gradients in evaluate(case, implementation):
        harness.assert_matches_oracle(case, result, gradients, variant)
        assert not gradients[len(case.operands) - 1][logits == -np.inf].any()


@pytest.mark.parametrize("name", WITH_LOGITS)
def test_a_head_with_no_softmax_is_nan_and_spoils_no_other(name, implementation):
    case = WITH_LOGITS[name]()
    logits = case.operands[-1].copy()
    by_head = logits.reshape(-1, 6)
    by_head[1], by_head[4, 5], by_head[9, 0] = -np.inf, np.nan, np.inf
    case = case.put(len(case.operands) - 1, logits)
    assert np.isnan(case.expected[0]).sum() == 3 * 8
    for variant, result, gradients in evaluate(case, implementation, [len(case.operands) - 1]):
        harness.assert_matches_oracle(case, result, gradients, variant)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_weights_are_accurate_over_the_range_of_exp(dtype, x64):
    """Two samples read a one and a zero, so the result is the sigmoid of the logits' difference."""
    x = np.linspace(np.log(np.finfo(dtype).tiny) + 1, 0, 4001).astype(dtype)
    attend = functools.partial(
        jd.fused_deform_attention,
        np.array([1, 0], dtype).reshape(2, 1, 1),
        [(2,)],
        np.full((len(x), 1, 1), 0.25, dtype),
        np.broadcast_to(np.array([[0], [1]], dtype), (len(x), 1, 1, 2, 1)),
        np.stack([x, 0 * x], -1).reshape(-1, 1, 1, 2),
        implementation="native",
    )
    # A GPU's exp2 takes the rounded product x * log2(e), whose error grows with x.
    ulps = 4 + harness.backend().is_gpu * np.abs(x)
    for variant in harness.variants():
        error = np.asarray(attend()).ravel() * (1 + np.exp(-np.longdouble(x))) - 1
        assert (np.abs(error) <= ulps * np.finfo(dtype).eps).all(), variant


@pytest.mark.parametrize("references", ["points", "boxes"])
def test_infinite_offsets_and_sizes_are_outside_with_zero_gradients(references, implementation):
    case = cases.attention(references=references)
    places, offsets = (case.operands[i].copy() for i in (REFERENCES, OFFSETS))
    offsets.reshape(-1)[:28:7] = np.inf, -np.inf, 1e30, -3e38
    places[1, 2:4, 0, -1] = np.inf, -1e30
    case = case.put(REFERENCES, places).put(OFFSETS, offsets)
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(case.expected))
    check(case, implementation)


def test_a_masked_query_may_hold_anything(implementation):
    case = cases.fused(masked=True, queries=40)
    case.operands[MASK][1, :35] = False
    mask, expected = case.operands[MASK], case.expected
    for i in REFERENCES, OFFSETS, LOGITS:
        case.operands[i][~mask] = np.nan
    cotangent = np.where(mask[..., None, None], case.cotangent, np.nan)
    for _, result, gradients in evaluate(case, implementation, cotangent=cotangent):
        jax.tree.map(assert_close, (result, gradients), expected)
        assert not any(gradients[i][~mask].any() for i in (REFERENCES, OFFSETS, LOGITS))


@pytest.mark.parametrize("references", ["points", "boxes"])
def test_a_broken_traced_table_gives_nan(references, implementation):
    value, *operands, mask = cases.attention(references=references, masked=True).operands
    attend = functools.partial(jd.fused_deform_attention, implementation=implementation)
    result = jax.jit(attend)(value, np.array([(5, 7), (3, 3)]), *operands, query_mask=mask)
    assert np.isnan(result).all()


@pytest.mark.parametrize("name", WITH_LOGITS)
def test_logits_have_no_transpose(name):
    """Weights have one, and taking logits for weights would give a wrong answer in silence."""
    case = WITH_LOGITS[name]()
    *others, logits = case.operands
    with pytest.raises(ValueError, match="only a linear function has a transpose"):
        function = functools.partial(case.function, *others, implementation="native")
        jax.linear_transpose(function, logits)(case.cotangent)


def test_xla_holds_no_locations_or_weights():
    case = cases.attention(references="points", queries=2000, points=8)
    run = jax.jit(harness.both_passes(case, implementation="native"))
    arguments = case.cotangent, *case.operands
    workspace = sum(plan.workspace_bytes for plan in jd.explain(run, *arguments))
    temporaries = run.lower(*arguments).compile().memory_analysis().temp_size_in_bytes
    assert temporaries - workspace < case.operands[LOGITS].nbytes / 4
