"""t5peek: find where a T5 model keeps its facts, and cut away the rest."""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from t5peek import studies
    from t5peek.common.errors import UserError
    from t5peek.common.input_warnings import InputWarning
    from t5peek.common.views.tokens import show_tokens
    from t5peek.data import load_questions as questions
    from t5peek.data import load_relations as relations
    from t5peek.data import load_treebanks as treebanks
    from t5peek.engine.compaction import compact
    from t5peek.engine.exploration.cache import ActivationCache
    from t5peek.engine.exploration.replacement import ActivationPatch, MeanAblation, ResampleAblation
    from t5peek.engine.loading import load
    from t5peek.engine.model import Model
    from t5peek.engine.saving import save
    from t5peek.methods.attribution.head_sweep import patch_heads
    from t5peek.nn.hooks import Hook, Site
    from t5peek.nn.interventions import Noise, Scale, Shift
    from t5peek.nn.masks import HeadMask, NeuronMask

# Imported on first use, so that a command's --help does not wait for JAX.
_LOCATIONS = {
    "load": "engine.loading:load",
    "save": "engine.saving:save",
    "compact": "engine.compaction:compact",
    "Model": "engine.model:Model",
    "questions": "data:load_questions",
    "relations": "data:load_relations",
    "treebanks": "data:load_treebanks",
    "HeadMask": "nn.masks:HeadMask",
    "NeuronMask": "nn.masks:NeuronMask",
    "Site": "nn.hooks:Site",
    "Hook": "nn.hooks:Hook",
    "Noise": "nn.interventions:Noise",
    "Scale": "nn.interventions:Scale",
    "Shift": "nn.interventions:Shift",
    "ActivationPatch": "engine.exploration.replacement:ActivationPatch",
    "MeanAblation": "engine.exploration.replacement:MeanAblation",
    "ResampleAblation": "engine.exploration.replacement:ResampleAblation",
    "ActivationCache": "engine.exploration.cache:ActivationCache",
    "patch_heads": "methods.attribution.head_sweep:patch_heads",
    "show_tokens": "common.views.tokens:show_tokens",
    "UserError": "common.errors:UserError",
    "InputWarning": "common.input_warnings:InputWarning",
    "studies": "studies:",
}
__all__ = list(_LOCATIONS)


def __getattr__(name: str) -> Any:
    if name not in _LOCATIONS:
        raise AttributeError(f"module 't5peek' has no attribute {name!r}")
    return pkgutil.resolve_name(f"t5peek.{_LOCATIONS[name]}")


def __dir__() -> list[str]:
    return __all__
