import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from jaxdeform import layers
from tests.cases import Draw

SHAPES = {
    "convs.0.weight": (4, 4, 3, 3),
    "convs.0.bias": (4,),
    "convs.0.conv_offset.weight": (27, 4, 3, 3),
    "convs.0.conv_offset.bias": (27,),
    "norm.weight": (4,),
    "norm.bias": (4,),
    "norm.running_mean": (4,),
    "norm.running_var": (4,),
    "activation.weight": (4,),
    "head.weight": (4, 4),
    "queries.weight": (5, 4),
    "level_embed": (2, 4),
}


class Model(nnx.Module):
    def __init__(self, **options):
        rngs = nnx.Rngs(0)
        self.convs = nnx.List([layers.DeformConv(4, 4, 3, rngs=rngs, **options)])
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.activation = layers.PReLU(4)
        self.head = nnx.Linear(4, 4, use_bias=False, rngs=rngs)
        self.queries = nnx.Embed(5, 4, rngs=rngs)
        self.level_embed = nnx.Param(jnp.zeros((2, 4)))
        self.dropout = nnx.Dropout(0.1, rngs=rngs)


def checkpoint(prefix=""):
    draw = Draw(0, ())
    entries = {prefix + name: draw.normal(*shape) for name, shape in SHAPES.items()}
    return entries | {f"{prefix}norm.num_batches_tracked": np.array(7)}


def assert_loaded(model, entries):
    conv = model.convs[0]
    pairs = {
        "convs.0.weight": np.einsum("hwio->oihw", conv.kernel[...]),
        "convs.0.conv_offset.weight": np.einsum("hwio->oihw", conv.conv_offset.kernel[...]),
        "convs.0.bias": conv.bias[...],
        "norm.weight": model.norm.scale[...],
        "norm.running_var": model.norm.var[...],
        "activation.weight": model.activation.negative_slope[...],
        "head.weight": model.head.kernel[...].T,
        "queries.weight": model.queries.embedding[...],
        "level_embed": model.level_embed[...],
    }
    for name, actual in pairs.items():
        np.testing.assert_array_equal(actual, entries[name].astype(actual.dtype), name)


@pytest.mark.parametrize("prefix", ["net.", "net"])
def test_names_and_layouts_under_a_prefix(prefix):
    model = Model()
    layers.load_state_dict(model, checkpoint("net.") | {"network.bias": 0}, prefix=prefix)
    assert_loaded(model, checkpoint())


def test_an_abstract_model_is_filled():
    model = nnx.eval_shape(Model)
    layers.load_state_dict(model, checkpoint())
    assert_loaded(model, checkpoint())


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_safetensors_file(dtype, tmp_path):
    entries = {name: x.astype(dtype) for name, x in checkpoint().items()}
    safetensors.numpy.save_file(entries, tmp_path / "model.safetensors")
    model = Model()
    layers.load_state_dict(model, tmp_path / "model.safetensors")
    assert model.head.kernel.dtype == np.float32
    assert_loaded(model, entries)


def test_a_file_of_another_format_is_refused(tmp_path):
    (tmp_path / "model.pth").write_bytes(b"PK\3\4" + bytes(100))
    for path in tmp_path / "model.pth", tmp_path:
        with pytest.raises(ValueError, match=r"must be a safetensors file, or .*torch\.load"):
            layers.load_state_dict(Model(), path)


def test_a_wrong_prefix_shows_the_checkpoints_keys():
    with pytest.raises(ValueError, match=r"prefix must start some of the keys 'model\.net\.convs"):
        layers.load_state_dict(Model(), checkpoint("model.net."), prefix="net.")


def test_sequences_dicts_and_shared_modules():
    model, shared = nnx.Module(), layers.PReLU()
    model.block = nnx.Sequential(shared, nnx.relu, layers.PReLU())
    model.heads = nnx.Dict(box=shared)
    slopes = {"block.0.weight": 0.5, "block.2.weight": 3.0, "heads.box.weight": 0.5}
    layers.load_state_dict(model, {name: np.array([x]) for name, x in slopes.items()})
    assert shared.negative_slope[0] == 0.5 and model.block.layers[2].negative_slope[0] == 3


def test_dtype_and_sharding_are_kept():
    model = Model(param_dtype=jnp.bfloat16)
    sharding = NamedSharding(jax.make_mesh((jax.device_count(),), ("x",)), P(None, "x"))
    model.head.kernel.set_value(jax.device_put(model.head.kernel[...], sharding))
    layers.load_state_dict(model, checkpoint())
    assert model.convs[0].kernel.dtype == jnp.bfloat16
    assert model.head.kernel.get_value().sharding == sharding
    assert not model.level_embed.get_value().committed


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"queries.weight": None}, ValueError, "missing 'queries.weight'"),
        ({"head.bias": np.zeros(4)}, ValueError, "unknown 'head.bias'"),
        ({"queries.weight": np.zeros((4, 5))}, ValueError, r"queries.weight.*\(5, 4\), got \(4, 5"),
        ({"queries.weight": np.zeros((5, 4), int)}, TypeError, "queries.weight.* a float dtype"),
    ],
)
def test_a_bad_entry_raises_and_changes_nothing(change, error, message):
    model = Model()
    before = jax.tree.leaves(nnx.state(model, nnx.Param))
    entries = {name: x for name, x in (checkpoint() | change).items() if x is not None}
    with pytest.raises(error, match=message):
        layers.load_state_dict(model, entries)
    np.testing.assert_equal(*jax.device_get([jax.tree.leaves(nnx.state(model, nnx.Param)), before]))


def test_only_a_strided_same_convolution_warns():
    layers.load_state_dict(Model(strides=2, padding=1), checkpoint())
    with pytest.warns(UserWarning, match=r'padding="SAME" is not.*convs\.0'):
        layers.load_state_dict(Model(strides=2), checkpoint())
