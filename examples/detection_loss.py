"""Deformable DETR's loss, which is now part of `jaxdeform.models`."""

from jaxdeform.models._loss import detection_loss, match, overlaps

__all__ = ["detection_loss", "match", "overlaps"]
