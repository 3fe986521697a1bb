"""The GPU's three scatters with atomics, and the rule that chooses between them."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxdeform as jd
from jaxdeform._core.backends import BACKENDS, Backend
from tests.support import cases, harness
from tests.support.cases import SAMPLERS
from tests.support.harness import check

on_gpus = pytest.mark.skipif(not harness.backend().is_gpu, reason="CPU kernels use no atomics")
MARKS = {"merged": "merged_samples", "sparse": "touched"}

# No side is a multiple of a band's lines, and the last level is lower than a band.
LEVELS = ((19, 37), (10, 13), (3, 5))
KEYS = sum(height * width for height, width in LEVELS)


@pytest.fixture
def force(monkeypatch):
    return functools.partial(monkeypatch.setenv, "JAXDEFORM_GPU_SCATTER")


def scatter_of(function, *arguments):
    text = jax.jit(function).lower(*arguments).as_text()
    (kind,) = [kind for kind, mark in MARKS.items() if mark in text] or ["plain"]
    return kind


def check_with(kind, case, wanted=None):
    run = harness.both_passes(case, wanted, implementation="native")
    assert scatter_of(run, case.cotangent, *case.operands) == kind
    check(case, "native", wanted)


@on_gpus
@pytest.mark.matrix
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
@pytest.mark.parametrize("channels", [3, 8, 24, 272])
@pytest.mark.parametrize("kind", MARKS)
@pytest.mark.parametrize("name", SAMPLERS)
def test_every_sampler_and_width(name, kind, channels, dtype, force):
    force(kind)
    # A convolution's chunks add to one array of sums.
    runs = "plain" if kind == "sparse" and "conv" in name else kind
    check_with(runs, SAMPLERS[name](channels=channels).astype(dtype))


TILED = {
    "encoder": lambda: cases.attention((1,), shapes=LEVELS, queries=KEYS, masked=True),
    "encoder with gaps": lambda: cases.attention((1,), shapes=LEVELS, queries=KEYS + 8, gap=2),
    "ragged": lambda: cases.attention((1,), shapes=LEVELS, queries=KEYS, points=(3, 6, 3)),
    "traced": lambda: cases.attention((1,), shapes=LEVELS, queries=300, points=15, traced=True),
    "scattered": lambda: cases.attention((1,), shapes=((150, 170),), queries=300, heads=1),
    "geometric": lambda: cases.geometric(queries=300, points=15, integers=True, heads=1),
    "aggregate": lambda: cases.aggregate(image=(19, 37), window=(3, 3), heads=1, channels=16),
    "conv": lambda: cases.conv((1,), image=(19, 37), window=(3, 3)),
    "warp": lambda: cases.sample((1,), image=(35, 41), points=(35, 41), padding="reflect"),
}


@on_gpus
@pytest.mark.parametrize("kind", ["plain", "merged"])
@pytest.mark.parametrize("name", TILED)
def test_many_tiles_of_neighbouring_queries(name, kind, force):
    force(kind)
    check_with(kind, TILED[name]())


@on_gpus
@pytest.mark.parametrize("kind", MARKS)
def test_one_pixel_gets_all_and_bad_numbers_get_nowhere(kind, force):
    force(kind)
    case = cases.attention(queries=400, points=4, masked=True).astype(jnp.bfloat16)
    locations = np.full_like(case.operands[1], 0.4)
    locations[:, ::7, :, :, 1] = [np.nan, 0.5]
    locations[:, ::9, :, :, 2] = [0.5, -np.inf]
    check_with(kind, case.put(1, locations))
    check_with(kind, case.put(1, np.full_like(locations, 1e30)), wanted=(0,))


def test_an_infinite_first_row_reaches_only_the_samples_that_read_it(implementation):
    """On a GPU, a corner that reads nothing loads that row."""
    x = jnp.ones((3, 4, 8)).at[0, 0].set(jnp.inf)
    points = jnp.array([[2.5, 3.5], [-7.0, 1.0]])
    sample = functools.partial(jd.sample, implementation=implementation)
    result, pull_back = jax.vjp(sample, x, points)
    np.testing.assert_array_equal(result[:, 0], [0.25, 0])
    np.testing.assert_array_equal(pull_back(jnp.ones((2, 8)))[1], [[-4, -4], [0, 0]])
    assert not pull_back(jnp.full((2, 8), jnp.inf))[0][0].any()


@pytest.mark.parametrize(
    ("batch", "queries", "dtype", "expected"),
    [
        (2, 21000, np.float32, "merged"),
        (2, 21000, jnp.bfloat16, "merged"),
        (2, 20000, np.float32, "plain"),  # These are not the pixels, so their order is unknown.
        (4, 300, np.float32, "plain"),
        (4, 300, jnp.bfloat16, "sparse"),
        (4, 3000, jnp.bfloat16, "plain"),
    ],
)
def test_the_rule(batch, queries, dtype, expected, monkeypatch):
    monkeypatch.setitem(BACKENDS, "cpu", Backend(mock.Mock(), is_gpu=True))

    def loss(value, *rest):
        return jd.deform_attention(value, ((100, 168), (50, 84)), *rest).sum()

    arguments = (
        jax.ShapeDtypeStruct((batch, 21000, 8, 32), dtype),
        jax.ShapeDtypeStruct((batch, queries, 8, 2, 4, 2), np.float32),
        jax.ShapeDtypeStruct((batch, queries, 8, 2, 4), np.float32),
    )
    assert scatter_of(jax.grad(loss), *arguments) == expected


@on_gpus
def test_an_unknown_override_is_refused(force):
    force("fast")
    with pytest.raises(ValueError, match="JAXDEFORM_GPU_SCATTER must be one of"):
        check(cases.attention(), "native")


@on_gpus
@pytest.mark.parametrize("kind", ["plain", "merged", "sparse", "sorted"])
def test_no_scatter_adds_the_cotangent_of_a_query_that_reads_nothing(kind, force):
    """A merged scatter sums those too, and pads its list with the cotangent of query 0."""
    force(kind.removeprefix("sorted"))
    case = cases.attention((1,), queries=45, channels=24, masked=True).astype(jnp.bfloat16)
    locations, mask = case.operands[1].copy(), case.operands[3].copy()
    mask[:, 0], mask[:, 1::5], locations[:, 1::5] = False, True, 7.0
    case = case.put(1, locations).put(3, mask)
    cotangent = case.cotangent.copy()
    cotangent[~mask], cotangent[:, 1::5] = np.nan, np.inf
    options = {"cotangent": cotangent, "deterministic_grad": kind == "sorted"}
    for variant, _, gradients in harness.evaluate(case, "native", **options):
        for i, gradient in gradients.items():
            harness.assert_close(gradient, case.expected[1][i], label=f"{variant}: gradient {i}")


@on_gpus
@pytest.mark.parametrize("points", [1, 33, 70])
def test_merging_levels_of_one_point_or_of_more_than_a_group(points, force):
    force("merged")
    case = cases.attention((1,), shapes=((4, 1), (2, 5)), queries=14, heads=1, points=points)
    check_with("merged", case)


@pytest.mark.parametrize("channels", [3, 8, 12])
def test_an_infinite_key_scores_infinity_at_any_width(channels, implementation):
    """A lane past the row's end loads the row's start, and must not multiply that by zero."""
    query, key = np.ones((1, 4, 1, channels), np.float32), np.ones((2, 1, channels), np.float32)
    key[1, 0, 0] = -np.inf
    index = np.arange(2, dtype=np.int32).reshape(1, 2, 1)
    result = jd.quadtree_score(query, key, index, implementation=implementation)
    np.testing.assert_array_equal(result[0, 0, :, 0], [channels, -np.inf])


@pytest.mark.parametrize("kind", ["plain", "merged", "sparse"])
def test_a_nan_cotangent_reaches_corners_of_weight_zero_as_in_plain_jax(kind, force):
    force(kind)
    _, pull_back = jax.vjp(lambda x: jd.sample(x, jnp.ones((1, 2))), jnp.ones((3, 3, 8)))
    assert np.isnan(pull_back(jnp.full((1, 8), jnp.nan))[0]).all(-1).sum() == 4


@on_gpus
@pytest.mark.slow
def test_a_problem_that_fills_a_real_gpu():
    """With just over 2^17 lanes, no query's samples are split, and a group takes several rounds."""
    case = cases.attention((1,), queries=2050, heads=8, channels=32, points=5)
    run = harness.both_passes(case, implementation="native")
    harness.assert_matches_oracle(case, *jax.jit(run)(case.cotangent, *case.operands))
