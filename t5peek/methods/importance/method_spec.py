"""Parses an item of `methods`: an importance method and suffixes that override settings, as in `grad_avg_global_ln`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from t5peek.common.arguments import spell_setting
from t5peek.common.constants import Reduction
from t5peek.common.errors import UserError
from t5peek.methods.importance.registry import IMPORTANCE_METHODS, RANDOM
from t5peek.methods.measurement import Measurement
from t5peek.nn.sublayers import HEADS, UNIT_KINDS, UnitKind

SAVED_MAP = "map"  # the method of scores that an earlier run saved


class Suffix(NamedTuple):
    """Sets `field` of a `MethodSpec` to `value`. `label` is for figures."""

    field: str
    value: Any
    label: str


UNIT_SUFFIXES = {name: Suffix("unit_kind", unit_kind, name) for name, unit_kind in UNIT_KINDS.items()}
PRUNING_SUFFIXES = UNIT_SUFFIXES | {
    "local": Suffix("sorting", "local", "local"),
    "global": Suffix("sorting", "global", "global"),
    "ln": Suffix("normalize", True, "layer-normalised"),
    "nln": Suffix("normalize", False, "not normalised"),
    "fixed": Suffix("fixed", True, "fixed scores"),
    "refit": Suffix("refit", True, "refitted"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MethodSpec:
    """How one map or pruning curve scores and ranks units.

    Attributes:
        name: As in result tables.
        method: A key of `IMPORTANCE_METHODS`, or `SAVED_MAP`.
        unit_kind: What is scored.
        sorting: Whether each sublayer type is ranked separately, or all units together.
        normalize: Whether scores are divided by their layer's l2 norm.
        fixed: Whether every round ranks by the unpruned model's scores.
        refit: Whether output projections are refitted after each round.
    """

    name: str
    method: str
    unit_kind: UnitKind = HEADS
    sorting: Literal["local", "global"] = "local"
    normalize: bool | None = None
    fixed: bool = False
    refit: bool = False

    @property
    def score_name(self) -> str:
        """Equal for specs that can share their scores. Stored steps use it as a key."""
        return f"{self.method}_{self.unit_kind.name}"

    def build_measurements(self, reduction: Reduction) -> dict[str, Measurement]:
        """Returns the measurement under `reduction`, keyed by `score_name`. Random and saved scores have none."""
        method = IMPORTANCE_METHODS.get(self.method)
        if method is None or method.build_measurement is None:
            return {}
        return {self.score_name: method.build_measurement(self.unit_kind, reduction)}


def parse_method_spec(name: str, suffixes: Mapping[str, Suffix], **defaults: Any) -> MethodSpec:
    """Parses an item of `methods`.

    Args:
        name: Such as `grad_avg_global_ln`.
        suffixes: Those that are allowed.
        **defaults: The fields of `MethodSpec` that no suffix overrides.

    Raises:
        UserError: The method or a suffix is unknown, or two suffixes conflict.
    """
    method, words = _split_name(name)
    fields = {suffixes[word].field: suffixes[word].value for word in words if word in suffixes}
    if method is None or len(fields) != len(words):
        raise UserError(
            f"Each of {spell_setting('methods')} must be one of {', '.join(IMPORTANCE_METHODS)}, not {name!r}. "
            f"It may end in any of _{', _'.join(suffixes)} that do not contradict each other."
        )
    return MethodSpec(name=name, method=method, **defaults | fields)


def is_random(name: str) -> bool:
    """Returns whether `name`, with or without suffixes, ranks units at random."""
    return _split_name(name)[0] == RANDOM


def format_method_label(name: str) -> str:
    """Returns a figure label for `name`, such as "Weight gradient (grad_avg), global". Other text is unchanged."""
    if name.startswith(f"{SAVED_MAP}_"):
        return f"Saved map: {name.removeprefix(f'{SAVED_MAP}_')}"
    method, words = _split_name(name)
    if method is None or not PRUNING_SUFFIXES.keys() >= set(words):
        return name
    label = IMPORTANCE_METHODS[method].label
    if method != RANDOM:
        label += f" ({method})"
    return ", ".join([label, *(PRUNING_SUFFIXES[word].label for word in words)])


def _split_name(name: str) -> tuple[str | None, list[str]]:
    matches = [method for method in IMPORTANCE_METHODS if f"{name}_".startswith(f"{method}_")]
    method = max(matches, key=len, default=None)
    return method, name.removeprefix(method or "").split("_")[1:]
