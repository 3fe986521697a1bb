"""Deformable DETR's loss, which lives in `jaxdeform.models`."""

from jaxdeform.models._loss import detection_loss, match, overlaps

__all__ = ["detection_loss", "match", "overlaps"]
