"""Reads the settings in transformers' config.json, and refuses those that are not implemented."""

import dataclasses
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from jaxdeform._core.checks import Checks

Settings = Mapping[str, Any]
Config = TypeVar("Config")

CHECK = Checks("config.json")


@dataclasses.dataclass(frozen=True)
class Common:
    """The fields that both detectors' configurations have."""

    num_queries: int = 300
    d_model: int = 256
    decoder_n_points: int = 4
    dropout: float = 0.1
    attention_dropout: float = 0.0
    class_cost: float = 1
    bbox_cost: float = 5
    giou_cost: float = 2
    bbox_loss_coefficient: float = 5
    giou_loss_coefficient: float = 2
    focal_alpha: float = 0.25

    @property
    def loss_options(self) -> dict[str, Any]:
        """These settings as the keywords of `detection_loss`."""
        return {
            "l1_weight": self.bbox_loss_coefficient,
            "giou_weight": self.giou_loss_coefficient,
            "alpha": self.focal_alpha,
            "class_cost": self.class_cost,
            "l1_cost": self.bbox_cost,
            "giou_cost": self.giou_cost,
        }


def require(settings: Settings, check: Checks = CHECK, **supported: Any) -> None:
    """Raises if any of these settings is present with another value."""
    for name, value in supported.items():
        if settings.get(name) not in (value, None):
            check.fail(name, f"be {value!r}", repr(settings[name]))


def section(settings: Settings, name: str, check: Checks = CHECK) -> Settings:
    """A setting that holds further settings. By default it is empty."""
    if not isinstance(value := settings.get(name) or {}, Mapping):
        check.fail(name, "be a dictionary", repr(value))
    return value


def listed(settings: Settings, name: str, kind: type = numbers.Integral) -> Sequence[Any] | None:
    """A setting that is a list of integers, or of strings."""
    value = settings.get(name)
    is_list = isinstance(value, list | tuple) and all(isinstance(x, kind) for x in value)
    if value is not None and not is_list:
        CHECK.fail(name, f"be a list of {'strings' if kind is str else 'integers'}", repr(value))
    return value


def read(kind: type[Config], settings: Settings) -> Config:
    """Fills the dataclass `kind` from the settings that it has fields for."""
    values: dict[str, Any] = {}
    for field in dataclasses.fields(kind):  # type: ignore[arg-type]
        name, value = field.name, settings.get(field.name)
        if value is None:
            continue
        if field.type is int:
            values[name] = CHECK.count(name, value)
        elif field.type is float:
            values[name] = CHECK.finite(name, value)
            if "drop" in name and not 0 <= value < 1:
                CHECK.fail(name, "be at least 0 and less than 1", value)
        else:
            CHECK.choice(name, value, (True, False))
            values[name] = value
    return kind(**values)


def num_labels(settings: Settings) -> int:
    count = len(section(settings, "id2label")) or settings.get("num_labels", 2)
    return CHECK.count("num_labels", count)


def require_divisors(config: Any, total: str, *names: str) -> None:
    for name in names:
        if (size := getattr(config, total)) % getattr(config, name):
            CHECK.fail(name, f"divide {total}, {size}", getattr(config, name))


def out_stages(settings: Settings, depth: int) -> tuple[int, ...]:
    """The stages of a backbone that feed the detector, counted from 1. By default, the last."""
    names = [x.removeprefix("stage") for x in listed(settings, "out_features", str) or [str(depth)]]
    given = listed(settings, "out_indices") or [int(x) if x.isdigit() else 0 for x in names]
    stages = [stage + depth + 1 if stage < 0 else stage for stage in given]
    if stages != sorted(set(stages)) or not 1 <= stages[0] <= stages[-1] <= depth:
        CHECK.fail("out_indices", f"be increasing stages from 1 to {depth}", given)
    return tuple(stages)
