"""Layers that `nnx.vmap` or `nnx.scan` stacked are saved and loaded as a list of them would be."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxdeform import layers
from tests.layers.examples import LAYERS, random_layer
from tests.support.cases import Draw
from tests.support.harness import assert_close


class Holder(nnx.Module):
    def __init__(self, **children):
        for name, child in children.items():
            setattr(self, name, child)


def block(rngs):
    """Its linear maps are square and as wide as the stack is deep, so only values show a slip."""
    return Holder(
        attention=nnx.MultiHeadAttention(3, 3, rngs=rngs),
        mlp=nnx.Sequential(nnx.Linear(3, 3, rngs=rngs), nnx.relu, nnx.Linear(3, 3, rngs=rngs)),
        norm=nnx.BatchNorm(3, rngs=rngs),
        scale=nnx.Param(jnp.ones(3)),
    )


linear = functools.partial(nnx.Linear, 4, 5)
KINDS = {name: example.construct for name, example in LAYERS.items()} | {
    "Linear": functools.partial(linear, use_bias=False),
    "Conv": functools.partial(nnx.Conv, 4, 6, (3, 2), feature_group_count=2),
    "ConvTranspose": functools.partial(nnx.ConvTranspose, 4, 5, (3, 2)),
    "Embed": functools.partial(nnx.Embed, 4, 5),
    "GroupNorm": functools.partial(nnx.GroupNorm, 4, 2),
    "Einsum": functools.partial(nnx.Einsum, "bi,ihd->bhd", (4, 2, 5), (2, 5)),
    "Sequential": lambda rngs: nnx.Sequential(linear(rngs=rngs), nnx.LayerNorm(5, rngs=rngs)),
    "list of layers": lambda rngs: Holder(layers=nnx.List([linear(rngs=rngs) for _ in range(2)])),
    "block of one": lambda rngs: Holder(dense=linear(rngs=rngs)),
    "block": block,
}


def stack(construct, *counts, axis=0):
    """`construct`'s layer with random values, stacked as `nnx.vmap` stacks it."""
    draw = Draw(0, ())
    return jax.tree.map(
        lambda x: jax.device_put(draw.normal(*x.shape[:axis], *counts, *x.shape[axis:])),
        random_layer(construct),
    )


def as_list(stacked):
    count = len(jax.tree.leaves(stacked)[0])
    return nnx.List([jax.tree.map(lambda x, i=i: np.asarray(x)[i], stacked) for i in range(count)])


def abstract(model):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), model)


def assert_same(first, second):
    np.testing.assert_equal(*jax.device_get([jax.tree.leaves(x) for x in (first, second)]))


def assert_saves_and_loads_as(model, unstacked):
    expected = layers.state_dict(unstacked)
    np.testing.assert_equal(layers.state_dict(model), expected)
    loaded = abstract(model)
    assert layers.load_state_dict(loaded, expected) == ([], [])
    assert_same(loaded, model)
    assert jax.tree.structure(loaded) == jax.tree.structure(model)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("construct", KINDS.values(), ids=KINDS)
def test_a_stack_is_its_layers(construct, count):
    stacked = stack(construct, count)
    assert_saves_and_loads_as(stacked, as_list(stacked))


@pytest.mark.parametrize("with_head", [False, True])
def test_a_stack_in_a_model(with_head):
    stacked, head = stack(block, 3), {"head": random_layer(nnx.Linear, 3, 3)} if with_head else {}
    assert_saves_and_loads_as(
        Holder(layers=stacked, **head), Holder(layers=as_list(stacked), **head)
    )


@pytest.mark.parametrize(
    "build",
    [
        lambda x, _: Holder(layers=x, level_embed=nnx.Param(jnp.ones((3, 2)))),
        lambda x, y: Holder(encoder=Holder(layers=x), decoder=Holder(res_blocks=y)),
    ],
)
def test_an_attributes_name_decides_where_shapes_cannot(build):
    """Every variable of these models has a first axis of 3, as if the model were the stack."""
    stacks = stack(block, 3), stack(linear, 3)
    assert_saves_and_loads_as(build(*stacks), build(*map(as_list, stacks)))


def test_lists_and_stacks_of_stacks():
    stacked = stack(block, 2, 3)
    rows = as_list(stacked)
    for model in stacked, rows:
        assert_saves_and_loads_as(model, nnx.List([as_list(row) for row in rows]))


@pytest.mark.parametrize("transform", [nnx.vmap, nnx.scan])
def test_a_scanned_model_computes_what_its_checkpoint_does(transform):
    def construct(key):
        rngs = nnx.Rngs(key)
        return Holder(dense=nnx.Linear(3, 3, rngs=rngs), dropout=nnx.Dropout(0, rngs=rngs))

    keys, draw = jax.random.split(jax.random.key(0), 3), Draw(0, ())
    stacked = transform(construct, in_axes=0, out_axes=0)(keys)
    weights, biases, x = draw.normal(3, 3, 3), draw.normal(3, 3), draw.normal(3)
    entries = {f"{i}.dense.weight": weights[i] for i in range(3)}
    layers.load_state_dict(stacked, entries | {f"{i}.dense.bias": biases[i] for i in range(3)})
    apply = nnx.scan(lambda x, layer: layer.dense(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    with jax.default_matmul_precision("highest"):
        actual = apply(x, stacked)
    for weight, bias in zip(weights, biases, strict=True):
        x = weight @ x + bias
    assert_close(actual, x)


def test_the_checkpoint_decides_where_shapes_cannot():
    """Two stacks of one depth look like one stack of pairs."""
    stacks = {"encoder": stack(block, 3), "decoder": stack(linear, 3)}
    expected = layers.state_dict(Holder(**{name: as_list(x) for name, x in stacks.items()}))
    model = abstract(Holder(**stacks))
    layers.load_state_dict(model, expected)
    assert_same(model, Holder(**stacks))
    layers.load_state_dict(model, expected, ignore="^(?!decoder.1)", strict=False)
    np.testing.assert_equal(layers.state_dict(model), expected)


def test_a_stack_remembers_the_form_of_its_entries():
    entries = {f"{i}.weight": Draw(i, ()).normal(5, 4, 1, 1) for i in range(3)}
    layers.load_state_dict(stacked := stack(KINDS["Linear"], 3), entries)
    np.testing.assert_equal(layers.state_dict(stacked), entries)


def test_a_checkpoint_of_another_depth():
    stacked = stack(linear, 3)
    before = layers.state_dict(stacked)
    shallow = {name: -x for name, x in before.items() if not name.startswith("2.")}
    with pytest.raises(ValueError, match=r"missing '2.bias', '2.weight'"):
        layers.load_state_dict(stacked, shallow)
    with pytest.raises(ValueError, match=r"unknown '3.bias'"):
        layers.load_state_dict(stacked, before | {"3.bias": before["2.bias"]})
    with pytest.raises(ValueError, match="must fill every layer of an abstract stack"):
        layers.load_state_dict(abstract(stacked), shallow, strict=False)
    missing, _ = layers.load_state_dict(stacked, shallow, strict=False)
    assert sorted(missing) == ["2.bias", "2.weight"]
    np.testing.assert_equal(layers.state_dict(stacked), before | shallow)


@pytest.mark.parametrize("construct", [linear, block, KINDS["DCNv3"]])
def test_one_layers_checkpoint_does_not_fill_a_stack(construct):
    with pytest.raises(ValueError, match=r"(under|missing) '[a-z.]*0\."):
        layers.load_state_dict(stack(construct, 3), layers.state_dict(random_layer(construct)))


def test_a_stack_that_was_saved_whole_still_loads():
    """The first release saved a stack's variables whole, and reversed a linear kernel's axes."""
    stacked = stack(lambda rngs: Holder(dense=linear(rngs=rngs), scale=nnx.Param(jnp.ones(2))), 3)
    dense, loaded = stacked.dense, abstract(stacked)
    whole = {"dense.weight": dense.kernel[...].T, "dense.bias": dense.bias[...]}
    layers.load_state_dict(loaded, whole | {"scale": stacked.scale[...]})
    assert_saves_and_loads_as(loaded, as_list(stacked))
    assert_same(loaded, stacked)


def test_a_stack_of_quadtree_layers_that_was_saved_whole_still_loads():
    """The first release padded its projections to the four axes of a 1x1 convolution."""
    stacked = stack(KINDS["QuadTreeAttention"], 3)
    whole = {
        f"{name[0]}_proj.weight": getattr(stacked, f"{name}_proj").kernel[...].T[..., None]
        for name in ("query", "key", "value")
    }
    whole["proj.weight"] = stacked.output_proj.kernel[...].T
    whole["proj.bias"] = stacked.output_proj.bias[...]
    whole["py_att.weight"] = stacked.level_logits[...]
    layers.load_state_dict(loaded := abstract(stacked), whole)
    assert_same(loaded, stacked)


@pytest.mark.parametrize("name", ["Linear", "Embed", "DeformAttention"])
def test_a_stack_along_another_axis_is_saved_whole_with_a_warning(name):
    stacked = stack(KINDS[name], 3, axis=1)
    with pytest.warns(UserWarning, match="cannot be split into its layers"):
        saved = layers.state_dict(stacked)
    layers.load_state_dict(loaded := abstract(stacked), saved)
    assert_same(loaded, stacked)


def test_a_stack_keeps_its_dtype_and_sharding():
    count = jax.device_count()
    sharding = jax.NamedSharding(jax.make_mesh((count,), ("layers",)), jax.P("layers"))
    saved = stack(linear, count)
    loaded = jax.tree.map(lambda x: jax.device_put(x.astype(jnp.bfloat16), sharding), saved)
    layers.load_state_dict(loaded, {name: -x for name, x in layers.state_dict(saved).items()})
    assert loaded.kernel.get_value().sharding == sharding
    assert_same(loaded, jax.tree.map(lambda x: -x.astype(jnp.bfloat16), saved))
