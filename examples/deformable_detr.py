"""`jaxdeform.models.DeformableDetr` behind the interface that it had as an example.

New programs should use `jaxdeform.models`. Here there is no dropout, and every output has a leading
axis of decoder layers.
"""

import dataclasses
import os
from typing import Any, NamedTuple

import jax
from flax import nnx

from jaxdeform import models
from jaxdeform.models import _deformable_detr


@dataclasses.dataclass(frozen=True)
class Config(_deformable_detr.Config):
    num_labels: int = 2
    dropout: float = 0.0
    tie_word_embeddings: bool = False


class Detections(NamedTuple):
    logits: jax.Array
    boxes: jax.Array
    locations: jax.Array
    weights: jax.Array


class DeformableDetr(models.DeformableDetr):
    def __init__(self, config: Config, backbone: Any, *, rngs: nnx.Rngs) -> None:
        super().__init__(dataclasses.asdict(config), backbone=backbone, rngs=rngs)

    def __call__(self, images: Any, mask: Any = None) -> Detections:  # type: ignore[override]
        found = super().__call__(images, mask)
        return Detections(found.layer_logits, found.layer_boxes, found.locations, found.weights)


def from_pretrained(folder: str | os.PathLike[str]) -> DeformableDetr:
    model: Any = models.from_pretrained(folder)
    model.__class__, model.rngs = DeformableDetr, None
    # List each head under every name that transformers has for it, for `layers.state_dict`.
    for heads in model.class_embed, model.bbox_embed:
        heads.extend([heads[0]] * (model.config.decoder_layers - len(heads)))
    if model.config.with_box_refine:
        model.model.decoder["bbox_embed"] = model.bbox_embed
    return model
