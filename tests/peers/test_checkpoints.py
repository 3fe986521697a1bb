"""torch.nn's modules go to Flax's and back, with the same results."""

import copy

import numpy as np
import pytest
import safetensors.torch
import torch
from flax import nnx

from jaxdeform import layers
from tests.peers.compare import assert_goes_back, perturbed, tensor
from tests.support.cases import Draw
from tests.support.harness import assert_close

RNGS = {"rngs": nnx.Rngs(0)}
# PyTorch's padding of (1, 0) and output padding of (1, 0), for a kernel of (3, 2).
UPSAMPLING = {"padding": ((1, 2), (1, 1)), **RNGS}
CHANNELS_FIRST = {
    "transposed": (
        lambda: torch.nn.ConvTranspose2d(4, 4, (3, 2), 2, (1, 0), (1, 0)),
        lambda: nnx.ConvTranspose(4, 4, (3, 2), 2, **UPSAMPLING),
    ),
    "transposed kernel": (
        lambda: torch.nn.ConvTranspose2d(4, 4, (3, 2), 2, (1, 0), (1, 0)),
        lambda: nnx.ConvTranspose(4, 4, (3, 2), 2, transpose_kernel=True, **UPSAMPLING),
    ),
    "transposed, SAME": (
        lambda: torch.nn.ConvTranspose2d(4, 3, 4, 2, 1),
        lambda: nnx.ConvTranspose(4, 3, (4, 4), 2, **RNGS),
    ),
    "1x1 for a linear map": (lambda: torch.nn.Conv2d(4, 4, 1), lambda: nnx.Linear(4, 4, **RNGS)),
    "grouped": (
        lambda: torch.nn.Conv2d(4, 6, (3, 1), padding=(1, 0), groups=2),
        lambda: nnx.Conv(4, 6, (3, 1), feature_group_count=2, **RNGS),
    ),
    "batch norm": (
        lambda: torch.nn.BatchNorm2d(4),
        lambda: nnx.BatchNorm(4, use_running_average=True, **RNGS),
    ),
    "group norm": (
        lambda: torch.nn.GroupNorm(2, 4),
        lambda: nnx.GroupNorm(4, 2, epsilon=1e-5, **RNGS),
    ),
    "instance norm": (
        lambda: torch.nn.InstanceNorm2d(4, affine=True),
        lambda: nnx.InstanceNorm(4, epsilon=1e-5, **RNGS),
    ),
    "prelu": (lambda: torch.nn.PReLU(4), lambda: layers.PReLU(4)),
}


@pytest.mark.parametrize(("peer", "build"), CHANNELS_FIRST.values(), ids=CHANNELS_FIRST)
def test_a_module_on_images(peer, build):
    theirs, ours, x = perturbed(peer()), build(), Draw(0, (2,)).normal(4, 5, 6)
    for buffer in filter(torch.is_floating_point, theirs.buffers()):
        buffer += torch.rand_like(buffer)
    layers.load_state_dict(ours, theirs.state_dict())
    expected = theirs(tensor(x)).detach().numpy().transpose(0, 2, 3, 1)
    assert_close(ours(x.transpose(0, 2, 3, 1)), expected)
    assert_goes_back(ours, theirs)


@pytest.mark.parametrize(("memory_features", "bias"), [(12, True), (12, False), (7, True)])
def test_multi_head_attention(memory_features, bias):
    sizes = {"kdim": memory_features, "vdim": memory_features}
    theirs = perturbed(torch.nn.MultiheadAttention(12, 3, bias=bias, batch_first=True, **sizes))
    ours = nnx.MultiHeadAttention(
        3, 12, in_kv_features=memory_features, use_bias=bias, decode=False, **RNGS
    )
    assert layers.state_dict(ours).keys() == theirs.state_dict().keys()
    layers.load_state_dict(ours, theirs.state_dict())
    draw = Draw(0, (2,))
    arrays = draw.normal(5, 12), draw.normal(6, memory_features), draw.normal(6, memory_features)
    assert_close(ours(*arrays), theirs(*map(tensor, arrays))[0].detach().numpy())
    assert_goes_back(ours, theirs)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16])
def test_narrow_tensors_load_exactly(dtype):
    ours, weight = nnx.Linear(3, 2, use_bias=False, **RNGS), torch.randn(2, 3).to(dtype)
    layers.load_state_dict(ours, {"weight": weight})
    np.testing.assert_array_equal(ours.kernel[...].T, weight.float())


def test_float8_in_a_file_is_refused_with_a_way_that_works(tmp_path):
    ours, path = layers.PReLU(2), tmp_path / "model.safetensors"
    safetensors.torch.save_file({"weight": torch.tensor([0.5, 3]).to(torch.float8_e4m3fn)}, path)
    with pytest.raises(TypeError, match=r"\['weight'\] must .* F8_E4M3; pass safetensors.torch"):
        layers.load_state_dict(ours, path)
    layers.load_state_dict(ours, safetensors.torch.load_file(path))
    assert ours.negative_slope[...].tolist() == [0.5, 3]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda module: module, r"got PReLU; pass its state_dict\(\)"),
        (
            lambda module: copy.deepcopy(module).to("meta").state_dict(),
            r"\['weight'\] must be a dense",
        ),
        (lambda module: {"weight": module.weight.to_sparse()}, r"\['weight'\] must be a dense"),
    ],
)
def test_what_holds_no_arrays_is_refused(source, message):
    with pytest.raises(TypeError, match=message):
        layers.load_state_dict(layers.PReLU(), source(torch.nn.PReLU()))
