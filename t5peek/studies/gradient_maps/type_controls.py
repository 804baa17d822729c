"""The type shuffle and type agreement (the paper's Figure 3)."""

import functools

import numpy as np
import pandas as pd

from t5peek.common.hashing import hash_content
from t5peek.data import Questions
from t5peek.data.entities import can_assign_types, has_types, is_pipeline_available
from t5peek.evaluation.intervals import compute_wilson_interval, to_columns
from t5peek.studies.gradient_maps.config import GradientSettings


def should_shuffle_types(questions: Questions, settings: GradientSettings) -> bool:
    """Returns whether `settings` select the type shuffle for `questions`."""
    return can_assign_types(questions, settings.spacy) if settings.type_shuffle is None else settings.type_shuffle


def should_compare_types(questions: Questions, settings: GradientSettings) -> bool:
    """Returns whether `settings` select type agreement, which needs spaCy even if `questions` have types."""
    is_requested = is_pipeline_available(settings.spacy) if settings.type_agreement is None else settings.type_agreement
    return is_requested and (settings.spacy is not None or not has_types(questions))


def shuffle_types(questions: Questions, seed: int) -> dict[int, int]:
    """Returns, by index, a question of another type for each typed one of `questions`, drawn by `seed` and content."""
    typed_indices = [index for index, example in enumerate(questions) if example.type]
    sorted_indices = sorted(typed_indices, key=lambda index: (questions[index].target, questions[index].question))

    @functools.cache
    def list_candidates(excluded_type: str | None) -> list[int]:
        return [index for index in sorted_indices if questions[index].type != excluded_type]

    replacements = {}
    for index in typed_indices:
        example = questions[index]
        candidates = list_candidates(example.type)
        if candidates:
            replacements[index] = candidates[hash_content(seed, example.question, example.target) % len(candidates)]
    return replacements


def compute_type_agreement(predictions: pd.DataFrame) -> pd.DataFrame:
    """Returns `GradientResult.agreement` for `predictions`, a `GradientResult.predictions`."""
    typed = predictions.dropna(subset="target_type")
    rows = []
    for name, subset in (("all", typed), ("wrong", typed[~typed["correct"]])):
        is_same = (subset["target_type"] == subset["prediction_type"]).to_numpy(bool)
        columns = to_columns({"same_type": compute_wilson_interval(is_same).scale_by(100)})
        matching_pairs = (subset["target_type"].value_counts() * subset["prediction_type"].value_counts()).sum()
        chance = 100 * matching_pairs / len(subset) ** 2 if len(subset) else np.nan
        rows.append({"answers": name, "count": len(subset), **columns, "chance": chance})
    return pd.DataFrame(rows)
