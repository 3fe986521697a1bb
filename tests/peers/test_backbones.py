"""The detectors' backbones, on trained weights and a photograph."""

import json
from pathlib import Path

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.torch
import skimage
import torch
import torchvision
import transformers
from flax import nnx

from examples import resnet
from jaxdeform import layers
from jaxdeform.models import _dinov2, _files, _resnet, _rf_detr
from tests.support.harness import assert_close, native_calls

pytestmark = pytest.mark.usefixtures("exact_products")


def download(name):
    patterns = ["config.json", "model.safetensors"]
    return Path(huggingface_hub.snapshot_download(name, allow_patterns=patterns))


def photograph(size=(160, 224)):
    photo = skimage.transform.resize(skimage.data.chelsea(), size)
    return ((photo - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(np.float32)[None]


def assert_same_maps(ours, theirs, images):
    with torch.no_grad():
        expected = theirs.eval()(torch.from_numpy(images.transpose(0, 3, 1, 2))).feature_maps
    for actual, peer in zip(jax.jit(type(ours).__call__)(ours, images), expected, strict=True):
        assert_close(actual, peer.numpy().transpose(0, 2, 3, 1), 1e-4)


def test_resnet_50():
    folder, stages = download("microsoft/resnet-50"), {"out_indices": [2, 3, 4]}
    settings = {"backbone_config": json.loads((folder / "config.json").read_text()) | stages}
    ours = nnx.eval_shape(lambda: _resnet.from_settings(settings, 4, rngs=nnx.Rngs(0)))
    layers.load_state_dict(ours, folder, prefix="resnet.", rename=resnet.FROM_TRANSFORMERS)
    theirs = transformers.ResNetBackbone.from_pretrained(folder, **stages)
    assert_same_maps(ours, theirs, photograph())


def test_dinov2_small_in_windows():
    folder = download("facebook/dinov2-small")
    settings = _rf_detr._DEFAULT_BACKBONE | {"num_windows": 2}
    ours = nnx.eval_shape(lambda: _dinov2.Dinov2(settings, rngs=nnx.Rngs(0)))
    layers.load_state_dict(ours, folder, rename=_files.rules(_rf_detr._FILE_NAMES))
    theirs = transformers.RfDetrDinov2Backbone(transformers.RfDetrDinov2Config(**settings))
    theirs.load_state_dict(transformers.Dinov2Model.from_pretrained(folder).state_dict())
    assert_same_maps(ours, theirs, photograph((168, 168)))


@pytest.mark.parametrize("size", ["resnet18", "resnet50"])
def test_real_weights_give_the_same_logits_when_made_deformable(size):
    ours = nnx.eval_shape(
        lambda: resnet.ResNet(*resnet.SIZES[size], num_classes=1000, rngs=nnx.Rngs(0))
    )
    pixels = torch.from_numpy(photograph().transpose(0, 3, 1, 2))
    if size == "resnet18":
        path = huggingface_hub.hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
        layers.load_state_dict(ours, path)
        theirs = torchvision.models.resnet18().eval()
        theirs.load_state_dict(safetensors.torch.load_file(path))
        expected = theirs(pixels)
    else:
        folder = download("microsoft/resnet-50")
        layers.load_state_dict(ours, folder, rename=resnet.FROM_TRANSFORMERS)
        expected = transformers.ResNetForImageClassification.from_pretrained(folder)(pixels).logits

    resnet.make_deformable(ours.layer4, modulated=size == "resnet50", rngs=nnx.Rngs(0))
    run = jax.jit(resnet.ResNet.logits).lower(ours, photograph()).compile()
    assert native_calls(run.as_text()).count("deform_conv_forward") == {"resnet18": 4}.get(size, 3)
    logits = run(ours, photograph())
    assert 281 <= logits.argmax() <= 285  # ImageNet's cats.
    assert_close(logits, expected.detach().numpy(), 1e-4)
