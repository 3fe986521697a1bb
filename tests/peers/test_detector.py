"""The whole models of examples/, loaded from files as transformers and timm save them."""

import json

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
from examples.deformable_detr import from_pretrained
from examples.detection_loss import detection_loss
from jaxdeform import layers
from tests.peers.compare import tensor
from tests.support.cases import Draw
from tests.support.harness import assert_close, native_calls

LABELS = np.array([[2, 0, 1], [1, -1, -1]])
TARGETS = np.random.default_rng(0).uniform(0.2, 0.6, (2, 3, 4)).astype(np.float32)
TINY_RESNET = {"embedding_size": 8, "hidden_sizes": [16, 16, 32, 32], "depths": [1, 2, 1, 1]}


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("highest"):
        yield


def their_detector(**options):
    """In a new model the offsets ignore the query, and the norms do nothing."""
    torch.manual_seed(0)
    sizes = {"d_model": 64, "encoder_ffn_dim": 48, "decoder_ffn_dim": 40, "num_queries": 7}
    depths = {"encoder_layers": 1, "decoder_layers": 2, "decoder_n_points": 3}
    heads = {"encoder_attention_heads": 4, "decoder_attention_heads": 2}
    config = transformers.DeformableDetrConfig(
        num_labels=3, auxiliary_loss=True, **sizes, **depths, **heads, **options
    )
    model = transformers.DeformableDetrForObjectDetection(config).requires_grad_()
    with torch.no_grad():
        for x in model.parameters():
            x += torch.randn_like(x) * (x[0].numel() ** -0.5 if x.ndim > 1 else 0.2)
        for x in model.buffers():
            x += 0.3 * torch.rand_like(x)
    return model.eval()


def padded_batch():
    images, mask = Draw(0, (2,)).normal(100, 140, 3), np.ones((2, 100, 140), bool)
    mask[1, 61:] = mask[1, :, 83:] = False
    return images * mask[..., None], mask


def run_theirs(model, images, mask):
    targets = [
        {"class_labels": tensor(labels[labels >= 0]), "boxes": tensor(boxes[labels >= 0])}
        for labels, boxes in zip(LABELS, TARGETS, strict=True)
    ]
    return model.double()(tensor(images.transpose(0, 3, 1, 2)), tensor(mask), labels=targets)


@pytest.mark.parametrize("refine", [False, True], ids=["plain", "refined-and-sharded"])
def test_the_detector_matches_in_logits_boxes_and_gradients(refine, tmp_path):
    backbone = transformers.ResNetConfig(**TINY_RESNET, out_indices=[2, 3, 4])
    theirs = their_detector(backbone_config=backbone, with_box_refine=refine)
    theirs.save_pretrained(tmp_path, max_shard_size="200KB" if refine else "1GB")
    assert (tmp_path / "model.safetensors.index.json").exists() == refine
    ours = from_pretrained(tmp_path)
    graph, parameters, rest = nnx.split(ours, nnx.Param, ...)

    def loss(parameters, images, mask):
        found = nnx.merge(graph, parameters, rest)(images, mask)
        return detection_loss(found.logits, found.boxes, LABELS, TARGETS), found

    batch = padded_batch()
    step = jax.jit(jax.value_and_grad(loss, has_aux=True)).lower(parameters, *batch).compile()
    assert native_calls(step.as_text()).count("fused_deform_attention_backward") == 3
    (value, found), gradients = step(parameters, *batch)
    expected = run_theirs(theirs, *batch)
    expected.loss.backward()

    assert expected.pred_boxes.std(1).min() > 0.01
    assert_close(found.logits[-1], expected.logits.detach().numpy(), 1e-4)
    assert_close(found.boxes[-1], expected.pred_boxes.detach().numpy(), 1e-4)
    assert_close(value, expected.loss.detach().numpy(), 1e-4)

    # Their backbone's norms are buffers, with no gradient.
    by_name = {name: x.grad for name, x in theirs.named_parameters()}
    wanted = nnx.clone(ours)
    missing, unknown = layers.load_state_dict(
        wanted, by_name, rename=resnet.FROM_TRANSFORMERS, strict=False
    )
    assert not unknown and all(".bn" in name or "downsample.1" in name for name in missing)
    actual = layers.state_dict(nnx.merge(graph, gradients, rest))
    for name, x in layers.state_dict(wanted).items():
        # A softmax ignores the bias of its keys.
        if name not in missing and not name.endswith(("k_proj.bias", "num_batches_tracked")):
            assert np.abs(x).max() > 0, name
            assert_close(actual[name], x, 1e-3, label=name)


def test_a_timm_backbone_loads_and_goes_back(tmp_path):
    theirs = their_detector(backbone="resnet18", num_feature_levels=5)
    theirs.save_pretrained(tmp_path)
    ours, batch = from_pretrained(tmp_path), padded_batch()
    found = nnx.jit(lambda model, *batch: model(*batch))(ours, *batch)

    for x in theirs.state_dict().values():
        x.zero_()
    theirs.load_state_dict({k: torch.from_numpy(x) for k, x in layers.state_dict(ours).items()})
    expected = run_theirs(theirs, *batch)
    assert_close(found.logits[-1], expected.logits.detach().numpy(), 1e-4)
    assert_close(found.boxes[-1], expected.pred_boxes.detach().numpy(), 1e-4)


@pytest.mark.parametrize(
    "change", [{"two_stage": True}, {"dilation": True}, {"backbone": "resnet50d"}], ids=str
)
def test_a_detector_of_another_kind_is_refused(change, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(change))
    with pytest.raises(ValueError, match=f"config.json: {next(iter(change))} must"):
        from_pretrained(tmp_path)


def photograph():
    photo = skimage.transform.resize(skimage.data.chelsea(), (160, 224))
    return ((photo - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(np.float32)[None]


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
        folder = huggingface_hub.snapshot_download(
            "microsoft/resnet-50", allow_patterns=["config.json", "model.safetensors"]
        )
        layers.load_state_dict(ours, folder, rename=resnet.FROM_TRANSFORMERS)
        expected = transformers.ResNetForImageClassification.from_pretrained(folder)(pixels).logits

    resnet.make_deformable(ours.layer4, modulated=size == "resnet50", rngs=nnx.Rngs(0))
    run = jax.jit(resnet.ResNet.logits).lower(ours, photograph()).compile()
    assert native_calls(run.as_text()).count("deform_conv_forward") == {"resnet18": 4}.get(size, 3)
    logits = run(ours, photograph())
    assert 281 <= logits.argmax() <= 285  # ImageNet's cats.
    assert_close(logits, expected.detach().numpy(), 1e-4)
