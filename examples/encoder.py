"""Deformable DETR's encoder, which lives in `jaxdeform.models`."""

from jaxdeform.models._blocks import FeedForward
from jaxdeform.models._transformer import Encoder, EncoderLayer

__all__ = ["Encoder", "EncoderLayer", "FeedForward"]
