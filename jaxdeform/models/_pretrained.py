"""Loads a detector from a folder, or from the Hugging Face Hub."""

import json
import os
import re
from pathlib import Path
from typing import Any

from flax import nnx

from jaxdeform import layers
from jaxdeform._core.checks import Checks
from jaxdeform._core.extras import needing
from jaxdeform._core.settings import Implementation
from jaxdeform.layers import _checkpoint
from jaxdeform.models import _blocks, _config
from jaxdeform.models._deformable_detr import DeformableDetr
from jaxdeform.models._detector import check_options, dropout_stream
from jaxdeform.models._rf_detr import RFDetr

_MODELS = {model._MODEL_TYPE: model for model in (DeformableDetr, RFDetr)}
_FILES = ["config.json", "preprocessor_config.json", "model*.safetensors", "model*.index.json"]
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")

_check = Checks("from_pretrained")


def from_pretrained(
    source: str | os.PathLike[str],
    *,
    num_labels: int | None = None,
    dtype: _blocks.Dtype = None,
    implementation: Implementation = None,
    remat: bool = False,
    rngs: nnx.Rngs | None = None,
) -> DeformableDetr | RFDetr:
    """Loads a Deformable DETR or an RF-DETR, in evaluation mode.

    A setting in the checkpoint that is not implemented raises a `ValueError` that names it.

    Args:
      source: a folder that `save_pretrained` wrote, here or in transformers, or a Hugging Face id
        such as `"Roboflow/rf-detr-base"`. The weights must be in safetensors files.
      num_labels: if it differs from the checkpoint's number of classes, the class heads start
        afresh, and all other weights are kept.
      dtype: of the matrix products and convolutions. Parameters and outputs stay in float32.
      implementation: passed on to the ops.
      remat: whether the backward pass recomputes each layer's activations, to save memory.
      rngs: for new class heads, and for dropout. By default `nnx.Rngs(0)`.
    """
    num_labels = None if num_labels is None else _check.count("num_labels", num_labels)
    rngs = nnx.Rngs(0) if rngs is None else rngs
    check_options(_check, dtype, rngs)
    folder = _folder(source)
    settings, preprocessor = _json(folder / "config.json"), None
    if (folder / "preprocessor_config.json").exists():
        preprocessor = _json(folder / "preprocessor_config.json")
    _config.CHECK.choice("model_type", settings.get("model_type"), [*_MODELS])
    kind = _MODELS[settings["model_type"]]
    _config.require(settings, architectures=[kind._ARCHITECTURE])

    if has_new_classes := num_labels not in (None, _config.num_labels(settings)):
        settings |= {"num_labels": num_labels, "id2label": None}
    options: dict[str, Any] = {"dtype": dtype, "implementation": implementation, "remat": remat}
    # The file fills every variable, so none needs a first value.
    model = nnx.eval_shape(
        lambda: kind(settings, preprocessor=preprocessor, rngs=nnx.Rngs(0), **options)
    )
    readers = _checkpoint.file_readers(_check, "source", _weights(folder))
    arrays = model._from_file({name: read() for name, read in readers.items()})
    if has_new_classes:
        for name in [name for name in arrays if "class_embed" in name and name.endswith(".weight")]:
            head = _blocks.class_head(model.config.d_model, len(model.id2label), rngs)
            arrays |= layers.state_dict(head, prefix=name.removesuffix("weight"))
    layers.load_state_dict(model, arrays)
    if model.rngs is not None:
        model.rngs = dropout_stream(_check, rngs)
    return model


def _folder(source: Any) -> Path:
    expected = "be a folder with a config.json, or a Hugging Face id such as 'owner/name'"
    if not isinstance(source, str | os.PathLike):
        _check.fail("source", expected, type(source).__name__, TypeError)
    folder = Path(source).expanduser()
    if isinstance(source, str) and _HUB_ID.fullmatch(source) and not folder.exists():
        with needing("models", "Downloading a model"):
            import huggingface_hub
        folder = Path(huggingface_hub.snapshot_download(source, allow_patterns=_FILES))
    if not (folder / "config.json").is_file():
        _check.fail("source", expected, repr(os.fspath(source)), FileNotFoundError)
    return folder


def _weights(folder: Path) -> Path:
    """What `save_pretrained` writes takes precedence over a variant, such as an fp16 one."""
    paths = [folder / name for name in ("model.safetensors", "model.safetensors.index.json")]
    found = [path for path in paths if path.is_file()]
    return found[0] if len(found) == 1 else folder


def _json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        _check.fail(str(path), "hold a JSON object", f"other contents ({error})")
