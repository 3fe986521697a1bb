"""Random shapes, dtypes, options and hostile coordinates, against the oracle.

The examples follow the run's seed, and JAXDEFORM_EXAMPLES sets how many each op gets. Since they
change with every commit, none may be a call on which right answers can differ. The builders keep
every sample off the kinks and ties, and the tolerance allows for sums that cancel.
"""

import dataclasses
import functools
import os

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import jaxdeform as jd
from tests.support import cases, oracle, selection
from tests.support.harness import TOLERANCES, assert_close, evaluate, variants

pytestmark = [
    pytest.mark.always,
    pytest.mark.filterwarnings("ignore:Generating overly large repr"),  # It would hide a failure.
]

HOSTILE_FLOATS = [np.nan, np.inf, -np.inf, 1e30, -1e30, 2.0**31, -(2.0**31)]
HOSTILE_INTEGERS = [-1, -(2**31), 2**31 - 1, 2**30]
PERIODIC = ["reflect", "mirror", "wrap"]


def sides(rank, low, high):
    return st.tuples(*[st.integers(low, high)] * rank)


ranks = st.sampled_from([2, 1, 2, 3])
common = {"batch": st.sampled_from([(), (1,), (3,), (2, 2)]), "seed": st.integers(0, 999)}
channels = st.integers(1, 20) | st.sampled_from([32, 40, 72, 96, 136, 200])
rows = {**common, "heads": st.integers(1, 5), "channels": channels}
indexed = rows | {name: st.integers(1, 12) for name in ("queries", "siblings", "samples", "keys")}


def window(rank):
    return {
        **rows,
        "image": sides(rank, 5, 9 if rank < 3 else 6),
        "window": sides(rank, 1, 3 if rank < 3 else 2),
        "strides": sides(rank, 1, 3),
        "dilation": sides(rank, 1, 2),
        "padding": st.sampled_from(["SAME", "VALID"]) | st.tuples(*[sides(2, 0, 3)] * rank),
    }


def call(draw, build, **strategies):
    """The case that `build` makes of drawn options. A failure's report shows the options."""
    options = draw(st.fixed_dictionaries(strategies))
    hypothesis.note(options)
    return build(**options)


def spoil(draw, case, floats=HOSTILE_FLOATS):
    """Replaces a few of the coordinates by hostile ones."""
    coordinates = case.operands[case.coordinates].copy()
    hostile = st.sampled_from(floats if case.coordinates in case.floats else HOSTILE_INTEGERS)
    changes = draw(st.dictionaries(st.integers(0, coordinates.size - 1), hostile, max_size=4))
    hypothesis.note(f"flat coordinates replaced: {changes}")
    coordinates.flat[list(changes)] = list(changes.values())
    return case.put(case.coordinates, coordinates)


def attention(draw, rules=("bilinear", "discrete"), **more):
    shapes = tuple(draw(st.lists(sides(draw(ranks), 1, 9), min_size=1, max_size=4)))
    points = st.integers(1, 9)
    if "geometric" not in rules:
        points |= sides(len(shapes), 1, 5)
    options = {
        "rule": st.sampled_from(rules),
        "shapes": st.just(shapes),
        "queries": st.integers(1, 40),
        "points": points,
        "masked": st.booleans(),
        "traced": st.booleans(),
        "gap": st.integers(0, 2),
    }
    return spoil(draw, call(draw, cases.attention, **rows, **options, **more))


def aggregate(draw):
    options = {"scale": st.sampled_from([1.0, 0.5, 2.0]), "softmax": st.booleans()}
    return spoil(draw, call(draw, cases.aggregate, **window(draw(ranks)), **options))


def conv(draw):
    heads, width = draw(rows["heads"]), draw(channels)
    total = heads * width
    groups = draw(st.sampled_from([n for n in range(1, total + 1) if total % n == 0]))
    options = {
        "heads": st.just(heads),
        "channels": st.just(width),
        "groups": st.just(groups),
        "features": st.integers(1, 1 + 40 // groups).map(lambda n: n * groups),
        "modulated": st.booleans(),
    }
    return spoil(draw, call(draw, cases.conv, **window(draw(ranks)) | options))


def paddings(rank):
    rule = st.sampled_from(["zeros", "border", *PERIODIC])
    return rule.map(lambda x: (x,) * rank) | st.tuples(*[rule] * rank)


def on_pixels(draw, build, **more):
    """`sample`, `splat` or `local_correlation`, which have the same methods and paddings."""
    rank = draw(ranks)
    padding = draw(paddings(rank))
    options = {
        "image": sides(rank, 1, 9),
        "points": st.lists(st.integers(1, 13), max_size=2).map(tuple),
        "channels": channels,
        "method": st.sampled_from(["linear", "nearest", "cubic", "bspline"]),
        "padding": st.just(padding),
        "reach": st.sampled_from([1, 3, 30]),
    }
    # A huge coordinate has no place in a periodic image.
    hostile = [np.nan] if set(padding) & set(PERIODIC) else HOSTILE_FLOATS
    return spoil(draw, call(draw, build, **common, **options | more), hostile)


def filled_sample(fill, **options):
    """The weights sum to one, so `sample(x, fill) = sample(x - fill, 0) + fill`."""
    case = cases.sample(**options)
    if not fill or "zeros" not in options["padding"]:
        return case

    def expected(x, coordinates):
        result, pull_back = case.oracle(x - fill, coordinates)
        return result + fill, pull_back

    function = functools.partial(case.function, fill_value=fill)
    return dataclasses.replace(case, function=function, oracle=expected)


def roi_align(draw):
    """The oracle takes no hostile box. Eight bins or more could put a sample on a kink."""
    options = {"image": sides(2, 1, 19), "queries": st.integers(1, 9), "bins": sides(2, 1, 7)}
    options |= common | {"channels": channels}
    if not (form := draw(st.sampled_from(["adaptive", None, "deformable", "channels_first"]))):
        return call(draw, cases.roi_align, **options)
    options |= {} if form == "adaptive" else {form: st.just(True)}
    return call(draw, cases.adaptive_roi_align, cap=st.none() | st.integers(1, 5), **options)


def prelu(draw):
    axes = tuple(draw(st.lists(st.integers(1, 40), min_size=1, max_size=3)))
    options = {"axis": st.integers(-len(axes), -1), "slope": st.sampled_from([None, (), (1,)])}
    return call(draw, cases.prelu, axes=st.just(axes), **common, **options)


# For each op, a function from Hypothesis' `draw` to a case.
STRATEGIES = {
    "deform_attention": attention,
    "fused_deform_attention": lambda draw: attention(
        draw, references=st.sampled_from(["point", "points", "box", "boxes"])
    ),
    "deform_aggregate": aggregate,
    "deform_conv": conv,
    "geometric_kernel_attention": lambda draw: attention(
        draw, ["geometric"], integers=st.booleans()
    ),
    "quadtree_score": lambda draw: spoil(draw, call(draw, cases.score, **indexed)),
    "quadtree_aggregate": lambda draw: spoil(
        draw, call(draw, cases.gather, shared=st.booleans(), **indexed)
    ),
    "sample": lambda draw: on_pixels(draw, filled_sample, fill=st.sampled_from([0, 2.5])),
    "splat": lambda draw: on_pixels(draw, cases.splat),
    "local_correlation": lambda draw: on_pixels(
        draw, cases.correlation, samples=st.integers(1, 12)
    ),
    "roi_align": roi_align,
    "prelu": prelu,
}


def largest(*arrays):
    return max(np.abs(x[np.isfinite(x)]).max(initial=0) for x in arrays)


def assert_matches_oracle(case, result, gradients, label):
    """As the harness' check, with room for sums whose terms cancel.

    Their error follows the size of the terms, and not that of the array that they end in. The
    slope across a side of one pixel is exactly zero under most paddings, and a small array may
    hold only small sums by chance. The largest number of the call stands for the terms. A sum of
    200 channels has terms of about 16, even where that number is small.
    """
    data = case.operands[case.data].dtype
    expected_result, expected_gradients = case.expected
    terms = largest(expected_result, *expected_gradients.values())
    slack = TOLERANCES["float64" if data == np.float64 else "float32"] * max(terms, 16)
    if case.op == "deform_conv":  # Only it may round anything to the data's dtype on the way.
        slack = max(slack, TOLERANCES[data.name] * terms)

    def compare(actual, expected, dtype, name):
        assert (actual.shape, actual.dtype) == (expected.shape, dtype), name
        actual = actual.astype(np.float64)
        if name != "result":  # The oracle's gradient is NaN where it may be anything.
            actual = np.where(np.isnan(expected), np.nan, actual)
        tolerance = max(slack, TOLERANCES[dtype.name] * largest(expected))
        np.testing.assert_allclose(actual, expected, 0, tolerance, err_msg=f"{label}: {name}")

    compare(result, expected_result, data, "result")
    for i, gradient in gradients.items():
        compare(gradient, expected_gradients[i], case.operands[i].dtype, f"gradient {i}")


@pytest.fixture
def for_random(request, seed, pytestconfig, x64):
    """A decorator that runs a function at once, on examples of the strategies that it is given."""
    is_twin = selection.is_twin(request.node)
    # Hypothesis always starts with the simplest example, so one fewer than this are random.
    examples = 20 if pytestconfig.option.all and not is_twin else 4
    settings = hypothesis.settings(
        max_examples=int(os.environ.get("JAXDEFORM_EXAMPLES", examples)),
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
        # Each step of shrinking would compile a program, and the options are readable as they are.
        phases=[hypothesis.Phase.generate],
    )
    seeded = hypothesis.seed(f"{seed} {request.node.name}")
    return lambda **strategies: lambda f: seeded(settings(hypothesis.given(**strategies)(f)))()


@pytest.mark.parametrize("name", cases.OPS)
def test_matches_oracle(name, implementation, for_random):
    floats = st.sampled_from(["float32", "bfloat16", "float16", "float64"]).map(jnp.dtype)

    @for_random(
        case=st.composite(lambda draw: STRATEGIES[name](draw))(),
        dtypes=st.tuples(floats, floats, st.sampled_from([np.float32, np.float64])),
        deterministic=st.booleans() if implementation == "native" else st.just(False),
        threads=sides(2, 2, 64),
    )
    def check(case, dtypes, deterministic, threads):
        case, options = case.astype(*dtypes), {"deterministic_grad": deterministic}
        assert case.op == name
        for variant, *results in evaluate(case, implementation, thread_counts=threads, **options):
            assert_matches_oracle(case, *results, variant)


def test_label_maps(for_random):
    @for_random(
        data=st.data(), dtype=st.sampled_from(["uint8", "int8", "int16", "int32", "uint32"])
    )
    def check(data, dtype):
        case = on_pixels(data.draw, filled_sample, fill=st.just(7), method=st.just("nearest"))
        x, coordinates = case.operands
        labels = np.random.default_rng(0).integers(0, 2**32, x.shape).astype(dtype)
        # A label cannot be NaN, so such a point counts as outside.
        expected = case.put(0, np.float64(labels)).expected[0]
        expected[np.isnan(expected)] = case.function.keywords.get("fill_value", 0)
        read = jax.jit(functools.partial(case.function, implementation="native"))
        for variant in variants():
            np.testing.assert_array_equal(read(labels, coordinates), expected, variant)


def test_spline_coefficients(for_random):
    @for_random(data=st.data(), rank=ranks, channels=st.integers(1, 5))
    def check(data, rank, channels):
        image, padding = data.draw(sides(rank, 1, 40 // rank)), data.draw(paddings(rank))
        x = np.random.default_rng(0).normal(size=(*image, channels))
        coefficients = np.asarray(jd.spline_coefficients(x, rank, padding=padding))
        pixels = np.moveaxis(np.indices(image, np.float64), 0, -1)
        result, _ = oracle.sample(coefficients, pixels, method="bspline", padding=padding)
        assert_close(result, x)


def test_quadtree_attention(for_random):
    """In float64, where rounding does not change which keys are selected."""

    @for_random(
        top_k=st.lists(st.integers(1, 9), max_size=2),
        maps=st.tuples(sides(2, 1, 2), sides(2, 1, 4)),
        heads=st.integers(1, 3),
        widths=sides(2, 1, 20),
        variant=st.sampled_from("AB"),
    )
    def check(top_k, maps, heads, widths, variant):
        rng, levels = np.random.default_rng(0), len(top_k) + 1
        pyramids = [
            [rng.normal(size=(y << i, x << i, heads, width)) for i in range(levels)]
            for (y, x), width in zip((*maps, maps[1]), (widths[0], *widths), strict=True)
        ]
        result = jd.quadtree_attention(*pyramids, top_k, variant=variant, implementation="native")
        weights = [1 / levels] * levels
        assert_close(result, oracle.quadtree_attention(*pyramids, top_k, variant, weights))
