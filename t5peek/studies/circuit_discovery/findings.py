"""The conclusion of `find_circuit`, and the warning about inexact scores."""

import pandas as pd

from t5peek.common.arguments import spell_setting
from t5peek.common.input_warnings import warn_about_input
from t5peek.methods.contrast_pairs import MIN_METRIC_GAP
from t5peek.reporting.formatting import describe_small_sample, format_interval, format_interval_column
from t5peek.studies.circuit_discovery.tables import estimate_metric_gap

_MAX_INTEGRATION_ERROR = 0.25


def select_evaluated_pairs(pairs: pd.DataFrame) -> pd.DataFrame:
    """Returns the rows of `CircuitResult.pairs` that faithfulness is measured on."""
    return pairs[pairs["held_out"]] if pairs["held_out"].any() else pairs


def describe_evaluated_pairs(pairs: pd.DataFrame) -> str:
    """Returns the sample size of the faithfulness on `CircuitResult.pairs`."""
    count = len(select_evaluated_pairs(pairs))
    noun = "pair" if count == 1 else "pairs"
    return f"{count:,} held-out {noun}" if pairs["held_out"].any() else f"the {count:,} {noun} that scored the edges"


def format_fraction(fraction: float) -> str:
    """Returns `fraction` as a percentage without trailing zeros."""
    return f"{100 * fraction:.3g}%"


def describe_circuit(faithfulness: pd.DataFrame, pairs: pd.DataFrame, circuit_fraction: float) -> str:
    """Returns the finding on the circuit of `circuit_fraction`, from the result's `faithfulness` and `pairs`."""
    evaluated = select_evaluated_pairs(pairs)
    sample = describe_evaluated_pairs(pairs)
    gap = estimate_metric_gap(evaluated)
    gap_text = f"corrupting the question lowers the metric by {format_interval(*gap, digits='.2f')} nats"
    if faithfulness["faithfulness"].isna().all():
        return f"There is no behaviour to explain: on {sample}, {gap_text}. Give pairs that the model distinguishes."

    rows = faithfulness[faithfulness["edge_fraction"] == circuit_fraction]
    values = dict(zip(rows["method"], format_interval_column(rows, "faithfulness", digits="z.2f"), strict=True))
    sentences = [
        f"The strongest {format_fraction(circuit_fraction)} of the edges ({rows['edges'].iloc[0]:,} of "
        f"{faithfulness['edges'].max():,}) have a faithfulness of {values['edges']} on {sample}. As many edges have "
        f"{values['nodes']} when chosen by node, and {values['random']} at random."
    ]
    if gap.value < 0 or gap.low <= 0:
        sentences.append(f"The model does not reliably prefer the given answers, so this says little: {gap_text}.")
    sentences.append(describe_small_sample(evaluated["group"].nunique(), "independent groups of pairs"))
    return " ".join(sentences).strip()


def compute_completeness(nodes: pd.DataFrame, pairs: pd.DataFrame) -> tuple[float, float]:
    """Returns the embedding's score in `nodes`, and the scoring `pairs`' mean gap, which an exact integral equals."""
    scoring = pairs[~pairs["held_out"]]
    embedding_score = nodes.loc[nodes["node"] == "encoder_embedding", "score"].item()
    return embedding_score, (scoring["clean_metric"] - scoring["corrupted_metric"]).mean()


def warn_about_scores(nodes: pd.DataFrame, pairs: pd.DataFrame) -> None:
    """Warns if the scores in `nodes` do not add up to the difference between the runs of `pairs`."""
    embedding_score, gap = compute_completeness(nodes, pairs)
    if abs(embedding_score - gap) > max(_MAX_INTEGRATION_ERROR * abs(gap), MIN_METRIC_GAP):
        warn_about_input(
            f"The scores of the embedding's edges add up to {embedding_score:.3g}, and corruption lowers the metric by "
            f"{gap:.3g}, so the scores are inexact. Raise {spell_setting('integration_steps')}, and use pairs of equal "
            "token counts. Faithfulness is measured exactly in any case."
        )
