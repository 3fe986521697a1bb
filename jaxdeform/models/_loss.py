"""The set loss of the DETR family: Hungarian matching, then class, L1 and generalised IoU terms.

Boxes are (cx, cy, w, h), as fractions of the unpadded image. Every image has the same number of
targets, and the label -1 pads them. So the matching compiles with the rest.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdeform._core.checks import Checks, Sizes
from jaxdeform.layers._base import widen
from jaxdeform.models._assignment import assign
from jaxdeform.models._targets import Targets

Terms = dict[str, jax.Array]

_WORST_COST = 1e6  # Stands in for NaN and infinity, on which the matching would never finish.


def _overlaps(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The intersection over union of boxes that broadcast, and its generalised form."""

    def area(sides: jax.Array) -> jax.Array:
        return sides[..., 0] * sides[..., 1]

    lows = a[..., :2] - a[..., 2:] / 2, b[..., :2] - b[..., 2:] / 2
    highs = a[..., :2] + a[..., 2:] / 2, b[..., :2] + b[..., 2:] / 2
    intersection = area(jnp.maximum(jnp.minimum(*highs) - jnp.maximum(*lows), 0))
    union = area(a[..., 2:]) + area(b[..., 2:]) - intersection
    hull = area(jnp.maximum(*highs) - jnp.minimum(*lows))
    # Two boxes of no area would give 0 / 0.
    iou = intersection / jnp.where(union == 0, 1, union)
    return iou, iou - (hull - union) / jnp.where(hull == 0, 1, hull)


def _box_terms(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The L1 distance of boxes that broadcast, and one minus their generalised IoU."""
    return jnp.abs(a - b).sum(-1), 1 - _overlaps(a, b)[1]


def _focal_terms(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The focal loss with gamma = 2, if the class is present and if it is absent."""
    p = jax.nn.sigmoid(logits)
    return (1 - p) ** 2 * jax.nn.softplus(-logits), p**2 * jax.nn.softplus(logits)


def _read(
    check: Checks, batch: str, logits: Any, boxes: Any, labels: Any, targets: Any
) -> tuple[jax.Array, jax.Array, Targets]:
    sizes: Sizes = {}
    leading = f"... {batch}" if batch else ""
    check.shape("logits", check.floats("logits", logits), f"{leading} Q classes", sizes)
    check.shape("boxes", check.floats("boxes", boxes), f"{leading} Q 4", sizes)
    logits, boxes = (widen(jnp.asarray(x)) for x in (logits, boxes))
    return logits, boxes, Targets.read(check, labels, targets, "targets", f"{batch} T", sizes)


def match(
    logits: ArrayLike,
    boxes: ArrayLike,
    labels: ArrayLike,
    targets: ArrayLike,
    *,
    class_cost: float = 1.0,
    l1_cost: float = 5.0,
    giou_cost: float = 2.0,
) -> jax.Array:
    """Assigns each target of one image to a different query, at the smallest total cost.

    A pair's cost is the weighted sum of the focal loss that the match would add, the L1 distance
    of the two boxes, and one minus their generalised IoU. A bad target raises as in a model's
    `loss`. If it is traced, the result is meaningless, and only the loss shows that.

    Args:
      logits: `[Q, classes]`, each for a sigmoid.
      boxes: `[Q, 4]` as (cx, cy, w, h), in fractions of the picture.
      labels: `[T]`. The label -1 is padding, which gets a query that no target has.
      targets: `[T, 4]`, like `boxes`.
      class_cost: the weight of the focal term.
      l1_cost: the weight of the L1 term.
      giou_cost: the weight of the generalised IoU term.

    Returns:
      `[T]`, the index of each target's query, or -1 where the queries have run out.
    """
    arguments = _read(Checks("match"), "", logits, boxes, labels, targets)
    return _match(*arguments, class_cost=class_cost, l1_cost=l1_cost, giou_cost=giou_cost)


@jax.jit
def _match(
    logits: jax.Array,
    boxes: jax.Array,
    targets: Targets,
    *,
    class_cost: float = 1.0,
    l1_cost: float = 5.0,
    giou_cost: float = 2.0,
) -> jax.Array:
    logits, boxes, targets = jax.lax.stop_gradient((logits, boxes, targets))
    if not len(targets.labels):
        return targets.labels
    present, absent = _focal_terms(logits.T[targets.labels])
    l1, giou = _box_terms(targets.boxes[:, None], boxes[None])
    cost = class_cost * (0.25 * present - 0.75 * absent) + l1_cost * l1 + giou_cost * giou
    cost = jnp.where(jnp.abs(cost) < _WORST_COST, cost, _WORST_COST)
    return assign(cost, targets.labels >= 0)


def detection_loss(
    logits: ArrayLike,
    boxes: ArrayLike,
    labels: ArrayLike,
    targets: ArrayLike,
    *,
    class_weight: float = 1.0,
    l1_weight: float = 5.0,
    giou_weight: float = 2.0,
    alpha: float = 0.25,
    iou_aware: bool = False,
    **costs: float,
) -> jax.Array:
    """The loss of Deformable DETR, or with `iou_aware` that of RF-DETR, per object in the batch.

    It treats targets as a model's `loss` does, bad ones included. Leading axes, such as one of
    decoder layers, are matched separately, and their losses add up.

    Args:
      logits: `[..., B, Q, classes]`, each for a sigmoid.
      boxes: `[..., B, Q, 4]` as (cx, cy, w, h), in fractions of the picture.
      labels: `[B, T]`, each object's class, and -1 for padding.
      targets: `[B, T, 4]`, like `boxes`.
      class_weight: of the classification term.
      l1_weight: of the L1 distance between matched boxes.
      giou_weight: of one minus their generalised IoU.
      alpha: the focal loss's weight on present classes, or the exponent below. If it is
        negative, the focal loss weighs present and absent classes alike, by 1.
      iou_aware: whether a matched class aims for the score `p ** alpha * IoU ** (1 - alpha)`,
        under a cross-entropy, rather than for 1 under the focal loss.
      **costs: the keywords of `match`.

    Returns:
      A scalar, in float32 or wider.
    """
    logits, boxes, objects = _read(Checks("detection_loss"), "B", logits, boxes, labels, targets)
    weights = {"class_weight": class_weight, "l1_weight": l1_weight, "giou_weight": giou_weight}
    options = weights | costs
    terms = summed_terms(logits, boxes, objects, alpha=alpha, iou_aware=iou_aware, **options)
    return sum(x.sum() for x in terms.values()) / objects.divisor()


@functools.partial(jax.jit, static_argnames="iou_aware")
def summed_terms(
    logits: jax.Array,
    boxes: jax.Array,
    targets: Targets,
    *,
    class_weight: float = 1.0,
    l1_weight: float,
    giou_weight: float,
    alpha: float,
    iou_aware: bool = False,
    **costs: float,
) -> Terms:
    """The weighted terms of `detection_loss`, each `[...]`: summed over the batch, not averaged."""
    # Multiplying by NaN makes the gradients NaN too, for training steps that never read the loss.
    poison = jnp.where(targets.is_valid, 1.0, jnp.nan)

    def one_image(logits: jax.Array, boxes: jax.Array, targets: Targets) -> Terms:
        queries = _match(logits, boxes, targets, **costs)
        is_pair = (targets.labels >= 0) & (queries >= 0)
        # Replace what padding reads. A zero cotangent times an infinite derivative would be NaN.
        matched = jnp.where(is_pair[:, None], boxes[queries], 0.5)
        chosen = jnp.where(is_pair, logits[queries, targets.labels], 0)
        # Count every class of every query as absent, then correct the matched ones.
        total_absent = _focal_terms(logits)[1].sum()
        present, absent = _focal_terms(chosen)
        if iou_aware:
            iou = _overlaps(matched, targets.boxes)[0]
            quality = jax.nn.sigmoid(chosen) ** alpha * iou ** (1 - alpha)
            quality = jax.lax.stop_gradient(jnp.maximum(quality, 0.01))
            correction = jax.nn.softplus(chosen) - quality * chosen - absent
        else:
            on_present, on_absent = (jnp.where(alpha < 0, 1, x) for x in (alpha, 1 - alpha))
            total_absent *= on_absent
            correction = on_present * present - on_absent * absent
        correction, l1, giou = (
            jnp.where(is_pair, x, 0).sum()
            for x in (correction, *_box_terms(matched, targets.boxes))
        )
        return {
            "class": class_weight * (total_absent + correction),
            "l1": l1_weight * l1,
            "giou": giou_weight * giou,
        }

    # `is_valid` is one flag for the whole batch.
    by_image = jax.vmap(one_image, (0, 0, Targets(0, 0, None)))  # type: ignore[arg-type]
    for _ in logits.shape[:-3]:
        by_image = jax.vmap(by_image, (0, 0, None))
    terms = by_image(poison * logits, poison * boxes, targets)
    return {name: x.sum(-1) for name, x in terms.items()}
