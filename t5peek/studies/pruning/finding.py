"""The conclusion of a pruning run."""

from collections.abc import Mapping

import pandas as pd

from t5peek.common.constants import Ablation
from t5peek.evaluation.metrics import EXACT_MATCH, Metric, get_task_metric
from t5peek.methods.importance.method_spec import is_random
from t5peek.methods.importance.registry import RANDOM
from t5peek.reporting.formatting import describe_small_sample
from t5peek.studies.pruning.curves import get_primary_method


def describe_finding(
    curve: pd.DataFrame,
    differences: pd.DataFrame,
    *,
    order: str,
    scored_counts: Mapping[str, int],
    ablation: Ablation = "zero",
) -> str:
    """Says how much the primary method retained, and whether that differs from its baseline.

    Args:
        curve: `PruneResult.table`.
        differences: `PruneResult.differences`.
        order: The setting `order`.
        scored_counts: `PruneResult.scored_counts`.
        ablation: The setting `ablation`.

    Returns:
        One or two sentences.
    """
    if curve["retained"].isna().all():
        return (
            "The unpruned model answers none of these questions correctly, so there is nothing for pruning to lose. "
            "Check the prompt, or try easier questions or a larger model, with another OUTPUT_DIR."
        )
    method = get_primary_method(curve)
    rounds = curve[(curve["method"] == method) & (curve["round"] > 0)]
    pairs = differences[(differences["method"] == method) & (differences["metric"] == "retained")]
    pairs = pairs[pairs["round"].isin(rounds["round"])]
    if not pairs.empty:
        pairs = pairs[pairs["baseline"] == min(pairs["baseline"], key=lambda name: name != RANDOM)]
        rounds = rounds[rounds["round"].isin(pairs["round"])]
    # The round is fixed in advance: selecting the largest difference would invalidate its interval.
    row = rounds.iloc[0 if order == "most" else -1]
    ranking = "at random" if is_random(method) else f"{order} important first by {method}"
    masked = "masked" if ablation == "zero" else f"masked by {ablation} ablation"
    condition = f"With {row['fraction']:.0%} of its {row['unit']} {masked}, {ranking}"
    metric = get_task_metric(curve.columns)
    is_exact = metric is EXACT_MATCH
    if note := describe_small_sample(row["known"], "known answers" if is_exact else "questions"):
        if is_exact:
            return f"{note} {condition}, the model keeps {row['retained'] * row['known']:.3g} of those {row['known']}."
        return (
            f"{note} {condition}, {metric.phrase} goes from {curve[metric.name].iloc[0]:.1f} to {row[metric.name]:.1f}."
        )
    total = f"the {row['known']:,} answers it knew" if is_exact else describe_retained_total(metric)
    finding = (
        f"{condition}, the model keeps {row['retained']:.0%} of {total} (95% interval "
        f"{100 * row['retained_low']:.0f} to {100 * row['retained_high']:.0f}; {metric.phrase} "
        f"{curve[metric.name].iloc[0]:.1f} to {row[metric.name]:.1f})."
    )
    if method in scored_counts and (note := describe_small_sample(scored_counts[method], "scoring questions")):
        return f"{finding} {note}"
    if pairs.empty:
        return finding
    return f"{finding} {_describe_difference(pairs[pairs['round'] == row['round']].iloc[0], row['retained'])}"


def describe_retained_total(metric: Metric) -> str:
    """Returns what `retained` is a fraction of under `metric`, which is not exact match."""
    if metric.needs_answers:
        return f"its {metric.phrase}"
    return "its outputs unchanged" if metric.is_binary else "its outputs, by chrF"


def _describe_difference(pair: pd.Series, retained: float) -> str:
    if pair["low"] > 0:
        verdict = f"so {pair['method']} keeps more"
    elif pair["high"] < 0:
        verdict = f"so {pair['method']} loses more"
    else:
        verdict = "and these questions cannot tell the two apart"
    baseline = "A random order" if pair["baseline"] == RANDOM else f"By {pair['baseline']} it"
    return (
        f"{baseline} keeps {retained - pair['difference']:.0%}, {verdict} ({100 * pair['difference']:+.0f} points, "
        f"95% interval {100 * pair['low']:+.0f} to {100 * pair['high']:+.0f})."
    )
