"""The set loss of the DETR family: Hungarian matching, then class, L1 and generalised IoU terms.

Boxes are (x, y, width, height) about their centres, as fractions of the unpadded image. Every image
has the same number of targets, and the label -1 pads them. So the matching compiles with the rest.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxdeform._core.checks import Checks, Sizes
from jaxdeform.layers._base import widen
from jaxdeform.models._assignment import assign

_WORST_COST = 1e6  # Stands in for NaN and infinity, on which the matching would never finish.


def overlaps(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The intersection over union of boxes that broadcast, and its generalised form."""

    def area(sides: jax.Array) -> jax.Array:
        return sides[..., 0] * sides[..., 1]

    lows = a[..., :2] - a[..., 2:] / 2, b[..., :2] - b[..., 2:] / 2
    highs = a[..., :2] + a[..., 2:] / 2, b[..., :2] + b[..., 2:] / 2
    intersection = area(jnp.maximum(jnp.minimum(*highs) - jnp.maximum(*lows), 0))
    union = area(a[..., 2:]) + area(b[..., 2:]) - intersection
    hull = area(jnp.maximum(*highs) - jnp.minimum(*lows))
    return intersection / union, intersection / union - (hull - union) / hull


def _box_loss(a: jax.Array, b: jax.Array, l1_weight: float, giou_weight: float) -> jax.Array:
    return l1_weight * jnp.abs(a - b).sum(-1) + giou_weight * (1 - overlaps(a, b)[1])


def _focal_terms(logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The focal loss with gamma = 2, if the class is present and if it is absent."""
    p = jax.nn.sigmoid(logits)
    return (1 - p) ** 2 * jax.nn.softplus(-logits), p**2 * jax.nn.softplus(logits)


def _read(check: Checks, batch: str, logits: Any, boxes: Any, labels: Any, targets: Any) -> Any:
    """Checks the arguments, and returns them in 32 bits with a harmless box for each padding."""
    sizes: Sizes = {}
    leading = f"... {batch}" if batch else ""
    check.shape("logits", check.floats("logits", logits), f"{leading} Q classes", sizes)
    check.shape("boxes", check.floats("boxes", boxes), f"{leading} Q 4", sizes)
    check.shape("labels", labels := check.integers("labels", labels), f"{batch} T", sizes)
    check.shape("targets", check.floats("targets", targets), f"{batch} T 4", sizes)
    if sizes["T"] > sizes["Q"]:
        check.fail(
            "labels", f"have at most one target for each of {sizes['Q']} queries", sizes["T"]
        )
    logits, boxes, targets = (widen(jnp.asarray(x)) for x in (logits, boxes, targets))
    return logits, boxes, jnp.asarray(labels), jnp.where(labels[..., None] < 0, 0.5, targets)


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
    of the two boxes, and one minus their generalised IoU.

    Args:
      logits: `[Q, classes]`, each for a sigmoid.
      boxes: `[Q, 4]` as (x, y, width, height) about their centres.
      labels: `[T]` with `T <= Q`. The label -1 is padding, which gets a query that no target has.
      targets: `[T, 4]`, like `boxes`.
      class_cost: the weight of the focal term.
      l1_cost: the weight of the L1 term.
      giou_cost: the weight of the generalised IoU term.

    Returns:
      `[T]`, the index of each target's query.
    """
    arguments = _read(Checks("match"), "", logits, boxes, labels, targets)
    logits, boxes, labels, targets = jax.lax.stop_gradient(arguments)
    if not len(labels):
        return labels
    present, absent = _focal_terms(logits.T[labels])
    cost = class_cost * (0.25 * present - 0.75 * absent)
    cost += _box_loss(targets[:, None], boxes[None], l1_cost, giou_cost)
    cost = jnp.where(jnp.abs(cost) < _WORST_COST, cost, _WORST_COST)
    return assign(cost, labels >= 0)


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

    A model's `loss` method calls this with the weights in its configuration. Leading axes, such as
    one of decoder layers, are matched separately, and their losses add up.

    Args:
      logits: `[..., B, Q, classes]`, each for a sigmoid.
      boxes: `[..., B, Q, 4]` as (x, y, width, height) about their centres.
      labels: `[B, T]` with `T <= Q`, and -1 for padding. One of `classes` or more gives NaN.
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
    arguments = _read(Checks("detection_loss"), "B", logits, boxes, labels, targets)
    logits, boxes, labels, targets = arguments
    classes = logits.shape[-1]

    def one_image(
        logits: jax.Array, boxes: jax.Array, labels: jax.Array, targets: jax.Array
    ) -> jax.Array:
        queries = match(logits, boxes, labels, targets, **costs)
        matched, chosen = boxes[queries], logits[queries, labels]
        # Count every class of every query as absent, then correct the matched ones.
        total_absent = _focal_terms(logits)[1].sum()
        present, absent = _focal_terms(chosen)
        if iou_aware:
            quality = jax.nn.sigmoid(chosen) ** alpha * overlaps(matched, targets)[0] ** (1 - alpha)
            quality = jax.lax.stop_gradient(jnp.maximum(quality, 0.01))
            correction = jax.nn.softplus(chosen) - quality * chosen - absent
        else:
            on_present, on_absent = (jnp.where(alpha < 0, 1, x) for x in (alpha, 1 - alpha))
            total_absent *= on_absent
            correction = on_present * present - on_absent * absent
        pairs = class_weight * correction + _box_loss(matched, targets, l1_weight, giou_weight)
        pairs = jnp.where(labels < classes, pairs, jnp.nan)
        return class_weight * total_absent + jnp.where(labels < 0, 0, pairs).sum()

    losses = jax.vmap(one_image)
    for _ in logits.shape[:-3]:
        losses = jax.vmap(losses, (0, 0, None, None))
    return losses(logits, boxes, labels, targets).sum() / jnp.maximum((labels >= 0).sum(), 1)
