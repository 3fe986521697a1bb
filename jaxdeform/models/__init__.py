"""Whole detectors in Flax NNX, which read and write transformers' checkpoints."""

from jaxdeform._core.extras import needing as _needing
from jaxdeform._core.extras import require_flax as _require_flax

_require_flax("models", "jaxdeform.models")
with _needing("models", "jaxdeform.models"):
    import PIL as _PIL  # noqa: F401

from jaxdeform.models._deformable_detr import DeformableDetr
from jaxdeform.models._loss import detection_loss, match
from jaxdeform.models._pretrained import from_pretrained
from jaxdeform.models._rf_detr import RFDetr

__all__ = ["DeformableDetr", "RFDetr", "detection_loss", "from_pretrained", "match"]
