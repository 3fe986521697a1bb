"""Deformable DETR in Flax NNX, from images to boxes, with iterative box refinement as an option.

    model = from_pretrained(folder)  # What transformers' save_pretrained wrote.
    detections = nnx.jit(lambda model, images, mask: model(images, mask))(model, images, mask)

Attributes are named as in transformers' `DeformableDetrForObjectDetection`. There is no dropout.
"""

import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jaxdeform as jd
from examples import resnet
from examples.decoder import BoxHead, DecoderLayer, Shapes
from examples.encoder import Encoder

# `save_pretrained` writes older names than those of the model in memory.
FROM_FILE = {
    r"backbone\.conv_encoder": "backbone",
    r"(layers\.\d+)\.(fc\d)": r"\1.mlp.\2",
    r"self_attn\.out_proj": "self_attn.o_proj",
}


@dataclasses.dataclass(frozen=True)
class Config:
    """The fields of transformers' `DeformableDetrConfig` that this model reads."""

    num_labels: int = 2
    num_queries: int = 300
    d_model: int = 256
    num_feature_levels: int = 4
    encoder_layers: int = 6
    encoder_ffn_dim: int = 1024
    encoder_attention_heads: int = 8
    encoder_n_points: int = 4
    decoder_layers: int = 6
    decoder_ffn_dim: int = 1024
    decoder_attention_heads: int = 8
    decoder_n_points: int = 4
    with_box_refine: bool = False


class Detections(NamedTuple):
    """Each has a leading axis of decoder layers. The last layer's are the answer."""

    logits: jax.Array  # [layers, B, Q, labels], each for a sigmoid.
    boxes: jax.Array  # [layers, B, Q, 4]: centre (x, y), width, height, over the unpadded image.
    locations: jax.Array  # [layers, B, Q, H, L, P, 2]: (x, y) over the padded image.
    weights: jax.Array  # [layers, B, Q, H, L, P]


def shrink_mask(mask: jax.Array, size: tuple[int, ...]) -> jax.Array:
    """As PyTorch's nearest-neighbour `interpolate`, which reads other pixels than JAX's resize."""
    rows, columns = (
        (np.arange(new, dtype=np.float32) * np.float32(old / new)).astype(int)
        for old, new in zip(mask.shape[1:], size, strict=True)
    )
    return mask[:, rows][:, :, columns]


def sine_positions(mask: jax.Array, features: int) -> jax.Array:
    """`[B, Y, X, features]`: waves along y, then along x, scaled to each unpadded image."""
    periods = 10000 ** (np.arange(features // 4, dtype=np.float32) / (features // 4))
    halves = []
    for axis in 1, 2:
        place = (mask.cumsum(axis) - 0.5) / (mask.sum(axis, keepdims=True) + 1e-6)
        angles = 2 * math.pi * place[..., None] / periods
        halves.append(jnp.stack([jnp.sin(angles), jnp.cos(angles)], -1).reshape(*mask.shape, -1))
    return jnp.concatenate(halves, -1)


class Transformer(nnx.Module):
    """Everything below the heads."""

    def __init__(self, config: Config, backbone: Any, rngs: nnx.Rngs) -> None:
        features, levels = config.d_model, config.num_feature_levels

        def projection(inputs: int, side: int, stride: int) -> nnx.Sequential:
            return nnx.Sequential(
                nnx.Conv(inputs, features, (side, side), stride, padding=side // 2, rngs=rngs),
                nnx.GroupNorm(features, 32, epsilon=1e-5, rngs=rngs),
            )

        self.backbone = nnx.Dict(model=backbone)
        widths = backbone.out_widths
        # Levels beyond the backbone's come from strided convolutions.
        extra = [features if i else widths[-1] for i in range(levels - len(widths))]
        self.input_proj = nnx.List(
            [*(projection(n, 1, 1) for n in widths), *(projection(n, 3, 2) for n in extra)]
        )
        self.level_embed = nnx.Param(rngs.params.normal((levels, features)))
        self.encoder = Encoder(
            features,
            config.encoder_ffn_dim,
            config.encoder_layers,
            num_heads=config.encoder_attention_heads,
            num_levels=levels,
            num_points=config.encoder_n_points,
            rngs=rngs,
        )
        self.query_position_embeddings = nnx.Embed(
            config.num_queries, 2 * features, embedding_init=nnx.initializers.normal(1), rngs=rngs
        )
        self.reference_points = nnx.Linear(features, 2, rngs=rngs)
        layers = [
            DecoderLayer(
                features,
                config.decoder_ffn_dim,
                num_heads=config.decoder_attention_heads,
                num_levels=levels,
                num_points=config.decoder_n_points,
                rngs=rngs,
            )
            for _ in range(config.decoder_layers)
        ]
        self.decoder = nnx.Dict(layers=nnx.List(layers))

    def encode(
        self, images: jax.Array, mask: jax.Array
    ) -> tuple[jax.Array, Shapes, jax.Array, jax.Array]:
        """The memory `[B, S, features]`, its level table, its mask, and the valid ratios."""
        maps = self.backbone["model"](images)
        levels = [project(x) for project, x in zip(self.input_proj, maps, strict=False)]
        for i, project in enumerate(self.input_proj[len(maps) :]):
            levels.append(project(levels[-1] if i else maps[-1]))
        masks = [shrink_mask(mask, level.shape[1:3]) for level in levels]
        positions = [
            sine_positions(own, len(embedding)) + embedding
            for own, embedding in zip(masks, self.level_embed[...], strict=True)
        ]

        x, shapes = jd.pyramid.flatten(levels)
        flat_mask, _ = jd.pyramid.flatten(masks, feature_axes=0)
        ratios = jd.pyramid.valid_ratios(masks)
        memory = self.encoder(x, jd.pyramid.flatten(positions)[0], flat_mask, shapes, ratios)
        return memory, shapes, flat_mask, ratios


class DeformableDetr(nnx.Module):
    """`backbone` takes images to a list of maps, whose channels are its `out_widths`."""

    def __init__(self, config: Config, backbone: Any, *, rngs: nnx.Rngs) -> None:
        self.config = config
        self.model = Transformer(config, backbone, rngs)
        features, depth = config.d_model, config.decoder_layers
        # Every class starts out with a probability of 1%.
        prior = nnx.initializers.constant(-math.log(99))
        self.class_embed = nnx.List(
            [
                nnx.Linear(features, config.num_labels, bias_init=prior, rngs=rngs)
                for _ in range(depth)
            ]
        )
        # A refining head corrects the last one's size, rather than setting it.
        sizes = [0 if i and config.with_box_refine else -2 for i in range(depth)]
        self.bbox_embed = nnx.List([BoxHead(features, size_logit=x, rngs=rngs) for x in sizes])
        if config.with_box_refine:  # Checkpoints hold these heads under either name.
            self.model.decoder["bbox_embed"] = self.bbox_embed

    def __call__(self, images: jax.Array, mask: jax.Array | None = None) -> Detections:
        """`images` are `[B, Y, X, 3]`. `mask [B, Y, X]` is `False` on padding, right and below."""
        if mask is None:  # The barrier keeps XLA from slowly folding the positions into constants.
            mask = jax.lax.optimization_barrier(jnp.ones(images.shape[:3], bool))
        memory, shapes, memory_mask, ratios = self.model.encode(images, jnp.asarray(mask, bool))

        table = self.model.query_position_embeddings.embedding[...]
        positions, x = jnp.split(jnp.broadcast_to(table, (len(images), *table.shape)), 2, -1)
        references = nnx.sigmoid(self.model.reference_points(positions))
        outputs = []
        for layer, classify, locate in zip(
            self.model.decoder["layers"], self.class_embed, self.bbox_embed, strict=True
        ):
            # References are over the unpadded image, and each level pads it by its own ratio.
            scales = jnp.tile(ratios, references.shape[-1] // 2)[:, None]
            on_levels = references[:, :, None] * scales
            x, sampling = layer(x, positions, on_levels, memory, shapes, memory_mask)
            boxes = locate(x, references)
            outputs.append((classify(x), boxes, *sampling))
            if self.config.with_box_refine:
                references = jax.lax.stop_gradient(boxes)
        return Detections(*map(jnp.stack, zip(*outputs, strict=True)))


def _require(settings: dict[str, Any], **supported: Any) -> None:
    for name, value in supported.items():
        if settings.get(name, value) not in (value, None):
            raise ValueError(f"config.json: {name} must be {value!r}, got {settings[name]!r}")


def _backbone(settings: dict[str, Any], rngs: nnx.Rngs) -> resnet.ResNet:
    """One of timm's plain ResNets, or transformers' own."""
    own = settings.get("backbone_config") or {"backbone": settings.get("backbone", "resnet50")}
    own = own | (settings.get("backbone_kwargs") or {})
    _require(own, output_stride=32, hidden_act="relu")
    _require(own, downsample_in_bottleneck=False, downsample_in_first_stage=False)
    stages = own.get("out_indices") or ((2, 3, 4) if settings["num_feature_levels"] > 1 else (4,))
    if own.get("model_type") == "resnet":
        sizes = own["depths"], own["hidden_sizes"], own["layer_type"] == "bottleneck"
        return resnet.ResNet(*sizes, stem_width=own["embedding_size"], out_stages=stages, rngs=rngs)
    if (name := own.get("backbone") or own["model_type"]) not in resnet.SIZES:
        raise ValueError(f"config.json: backbone must be one of {[*resnet.SIZES]}, got {name!r}")
    return resnet.ResNet(*resnet.SIZES[name], out_stages=stages, rngs=rngs)


def from_pretrained(folder: str | os.PathLike[str]) -> DeformableDetr:
    """Loads what `DeformableDetrForObjectDetection.save_pretrained` wrote, sharded or not."""
    settings = json.loads(Path(folder, "config.json").expanduser().read_text())
    _require(settings, model_type="deformable_detr", two_stage=False, dilation=False)
    _require(settings, position_embedding_type="sine", activation_function="relu")
    if "id2label" in settings:
        settings["num_labels"] = len(settings["id2label"])
    names = {field.name for field in dataclasses.fields(Config)}
    config = Config(**{name: settings[name] for name in names & settings.keys()})

    def build() -> DeformableDetr:
        rngs = nnx.Rngs(0)
        backbone = _backbone(dataclasses.asdict(config) | settings, rngs)
        return DeformableDetr(config, backbone, rngs=rngs)

    model = nnx.eval_shape(build)  # The file fills every variable, so none needs a first value.
    rename = FROM_FILE | resnet.FROM_TRANSFORMERS
    # A head that all layers share is saved once, as the first layer's.
    heads_only = [r"^(?!.*(class|bbox)_embed)"]
    missing, _ = jd.layers.load_state_dict(model, folder, ignore=heads_only, strict=False)
    for name in "class_embed", "bbox_embed":
        heads = getattr(model, name)
        if any(key.startswith(f"{name}.1.") for key in missing):
            for i in range(1, len(heads)):
                heads[i] = heads[0]
    jd.layers.load_state_dict(model, folder, rename=rename)
    return model
