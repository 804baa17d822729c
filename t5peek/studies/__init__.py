"""The studies: functions from a model and its inputs to tables. Each is imported from its package on first use."""

import pkgutil
from typing import Any

_PACKAGES = {
    "answer": "answering",
    "importance": "unit_importance",
    "prune": "pruning",
    "roles": "role_ablation",
    "gradients": "gradient_maps",
    "noise": "noise_injection",
    "trace": "causal_tracing",
    "finetune": "finetuning",
    "amnesic": "amnesic_probing",
    "consistency": "paraphrase_consistency",
    "score_predictions": "paraphrase_consistency",
    "causal": "corpus_effects",
    "explain_answer": "explanation",
    "find_circuit": "circuit_discovery",
    "edit_facts": "knowledge_editing",
}
__all__ = list(_PACKAGES)


def __getattr__(name: str) -> Any:
    if name not in _PACKAGES:
        raise AttributeError(f"module 't5peek.studies' has no attribute {name!r}")
    return pkgutil.resolve_name(f"t5peek.studies.{_PACKAGES[name]}.study:{name}")


def __dir__() -> list[str]:
    return __all__
