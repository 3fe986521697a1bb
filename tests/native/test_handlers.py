"""Anyone can make a custom call, so the handlers must not trust Python's checks."""

import contextlib
import dataclasses
import functools
import math
from unittest import mock

import jax
import numpy as np
import pytest

import jaxdeform as jd
from jaxdeform._sampling import columns
from tests.support import calls, harness
from tests.support.cases import OPS, attention

# Axes that no other buffer has, so that any size is right.
FREE_AXES = {("data", 1)}
OPTIONAL_ATTRIBUTES = {"discrete", "deterministic", "hint", "points_per_level"}
Refusal = (ValueError, jax.errors.JaxRuntimeError)


@functools.cache
def recorded(name):
    found = calls.record(OPS[name]()) + calls.record(OPS[name](), tangent=True)
    if name == "deform_attention":
        found += calls.record(attention(traced=True))
    if harness.backend().is_gpu:
        found += calls.record(OPS[name](), deterministic=True)
        for scatter in ("merged", "banded") if name != "prelu" else ():
            with jd.use_plan(scatter=scatter):
                found += [x for x in calls.record(OPS[name]()) if "backward" in x.target]
        if name == "deform_conv":
            with mock.patch.object(columns, "chunk_bytes", lambda _: 12_000):
                found += calls.record(OPS[name]())
    return list({call.signature(): call for call in found}.values())


def changed(call, field, name, value):
    entries = {**getattr(call, field), name: value}
    return dataclasses.replace(call, **{field: {k: x for k, x in entries.items() if x is not None}})


def retyped(call, field, name, shape, dtype):
    make = np.zeros if field == "operands" else jax.ShapeDtypeStruct
    return changed(call, field, name, make(shape, dtype))


def each_buffer(name):
    for call in recorded(name):
        for field in "operands", "results":
            for key, x in getattr(call, field).items():
                # The kernels never index an operand that is updated in place, only its result. A
                # workspace may have any type, since only its size in bytes is used.
                if key != "workspace" and (field == "results" or key not in call.results):
                    yield call, field, key, x


def is_refused(call):
    try:
        call.run()
    except Refusal as error:
        assert "jaxdeform: " in str(error)
        return True
    return False


@pytest.mark.matrix
@pytest.mark.parametrize("name", OPS)
def test_a_buffer_of_another_shape_is_refused(name):
    for call, field, key, x in each_buffer(name):
        for axis in range(x.ndim):
            shape = (*x.shape[:axis], 2 * x.shape[axis] + 1, *x.shape[axis + 1 :])
            refused = is_refused(retyped(call, field, key, shape, x.dtype))
            # Without weights or gradients, only the coordinates tell how many samples a point has.
            counts_samples = (key, axis) == ("coordinates", 3) and "method" in call.attributes
            assert refused or counts_samples or (key, axis) in FREE_AXES, (call.target, key, axis)
        # XLA drops a call whose result is empty.
        for shape in [(*x.shape, 1), ()] + [(0, *x.shape[1:])] * (field == "operands"):
            assert is_refused(retyped(call, field, key, shape, x.dtype)), (call.target, key, shape)


@pytest.mark.matrix
@pytest.mark.parametrize("name", OPS)
def test_a_buffer_of_another_kind_of_dtype_is_refused(name):
    for call, field, key, x in each_buffer(name):
        for dtype in np.int8, np.int32 if x.dtype == bool else bool:
            assert is_refused(retyped(call, field, key, x.shape, dtype)), (call.target, key, dtype)


@pytest.mark.matrix
@pytest.mark.parametrize("name", OPS)
def test_a_missing_or_mistyped_attribute_is_refused(name):
    for call in recorded(name):
        for attribute in call.attributes:
            wrong = [7 if attribute == "hint" else "text", (1, 2, 3)]
            for value in wrong + [None] * (attribute not in OPTIONAL_ATTRIBUTES):
                assert is_refused(changed(call, "attributes", attribute, value)), attribute
        for names in "", "data", "a b c d e f g h i j k l":
            assert is_refused(changed(call, "attributes", "operands", names))


@pytest.mark.matrix
@pytest.mark.parametrize("name", OPS)
def test_a_buffer_of_an_unknown_name_is_refused(name):
    """Ignored, a misspelt mask would change the result, and an unwritten result be garbage."""
    for call in recorded(name):
        for field in "operands", "results":
            shape = next(iter(call.operands.values())).shape
            with pytest.raises(Refusal, match=f"{field[:-1]} masks is unknown"):
                retyped(call, field, "masks", shape, np.float32).run()
        if "output" in call.results and "data" in call.operands:
            data = call.operands["data"]
            with pytest.raises(Refusal, match="result data_grad is unknown"):
                retyped(call, "results", "data_grad", data.shape, data.dtype).run()


@pytest.mark.gpu
@pytest.mark.parametrize("name", OPS)
def test_a_gpu_call_refuses_results_that_xla_has_moved(name):
    """As dynamic-slice fusion would, if no barrier stood in its way."""
    updating = [call for call in recorded(name) if "data_grad" in call.operands]
    assert updating or name != "deform_conv"  # Its chunks add to one gradient.
    for call in updating:
        with pytest.raises(Refusal, match="placed result data_grad apart from operand data_grad"):
            call.run(aliases={})
    for call in recorded(name):
        first, x = next(iter(call.operands.items()))
        if "output" in call.results and call.results["output"].shape == x.shape:
            with pytest.raises(Refusal, match=f"placed result output on top of operand {first}"):
                call.run(aliases={0: 0})


@pytest.mark.matrix
@pytest.mark.parametrize("name", OPS)
def test_extreme_attributes_are_refused_or_harmless(name):
    """Some are valid. The sanitized builds see any access that strays."""
    for call in recorded(name):
        for attribute, x in call.attributes.items():
            if type(x) in (int, tuple):
                extremes = [
                    n if type(x) is int else (n,) * len(x) for n in (0, -1, 2**31 - 1, 2**40)
                ]
                outcomes = [is_refused(changed(call, "attributes", attribute, n)) for n in extremes]
                assert outcomes[-1], attribute


@pytest.mark.matrix
@pytest.mark.parametrize("name", OPS)
def test_missing_buffers_and_wild_integers_leave_the_backend_working(name):
    rng = np.random.default_rng(0)
    for call, field, key, x in each_buffer(name):
        if len(getattr(call, field)) > 1:
            with contextlib.suppress(*Refusal):
                changed(call, field, key, None).run()
        if field == "operands" and x.dtype == np.int32:
            wild = rng.choice(np.int32([-(2**31), -1, 0, 1, 5, 46341, 2**31 - 1]), x.shape)
            changed(call, field, key, wild).run()
    harness.check(OPS[name](), "native")


@pytest.mark.gpu
@pytest.mark.parametrize("name", sorted(set(OPS) - {"prelu"}))
def test_a_workspace_of_any_size_is_refused_or_enough(name):
    with_workspace = [call for call in recorded(name) if "workspace" in call.results]
    assert with_workspace
    for call in with_workspace:
        *expected, _ = call.run()
        *batch, size = call.results["workspace"].shape
        for other in 1, size // 2, 2 * size + 1:
            resized = retyped(call, "results", "workspace", (*batch, other), np.uint8)
            if other > size or not is_refused(resized):
                list(map(harness.assert_close, resized.run(), expected))


@pytest.mark.parametrize(
    "hint", ["scatter=telepathic isa=sve warp=9", "fold packing= =1", "parts=-1 tile=99999999999"]
)
def test_choices_that_this_release_does_not_know_are_ignored(hint):
    """A program that a later release exported may hold them."""
    for call in recorded("deform_attention")[:2]:
        hinted = changed(call, "attributes", "hint", hint)
        harness.assert_close(hinted.run()[0], call.run()[0])


def test_a_tangent_that_cannot_be_taken_is_refused():
    forward, backward = calls.record(attention(rule="discrete"))
    operands = forward.operands | {"coordinates_tangent": forward.operands["coordinates"]}
    target = forward.target.replace("forward", "tangent")
    with pytest.raises(Refusal, match="rounded coordinates have no gradient or tangent"):
        dataclasses.replace(forward, target=target, operands=operands).run()
    with pytest.raises(Refusal, match="operand coordinates_tangent is unknown"):
        dataclasses.replace(forward, operands=operands).run()
    with pytest.raises(Refusal, match="operand data_tangent is unknown"):
        changed(backward, "operands", "data_tangent", backward.operands["data"]).run()


def test_sizes_that_come_as_a_shape_are_checked_too():
    call = calls.record(OPS["sample"]())[0]

    def with_image(*sizes):
        shape = np.zeros((2, 0, *sizes), np.int32)
        return changed(
            changed(call, "attributes", "image", None), "operands", "image_as_shape", shape
        )

    np.testing.assert_array_equal(with_image(5, 7).run(), call.run())
    assert all(is_refused(with_image(*sizes)) for sizes in [(5, 8), (35,), (0, 7), ()])


@pytest.mark.parametrize("axes", [(9,), (-1,), (1,), (2, 2)])
def test_squeezed_axes_that_do_not_restore_the_shape_are_refused(axes):
    call = recorded("sample")[0]
    assert is_refused(changed(call, "attributes", "data_squeezed", axes))


def test_a_result_may_have_any_shape_of_the_size_that_its_axes_give():
    call = recorded("sample")[0]
    (batch, *axes), dtype = call.results["output"].shape, call.results["output"].dtype

    def flat(size, *claimed):
        resized = retyped(call, "results", "output", (batch, size), dtype)
        return changed(resized, "attributes", "output_axes", claimed)

    size = math.prod(axes)
    np.testing.assert_array_equal(flat(size, *axes).run()[0].ravel(), call.run()[0].ravel())
    assert all(is_refused(flat(other, *axes)) for other in (size - 1, size // 2, 2 * size))
    assert all(is_refused(flat(size, *wrong)) for wrong in [(size,), (0, size), (-1, -size)])
