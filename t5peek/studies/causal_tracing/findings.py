"""States a trace's finding in words. The stronger stack is always determined from exact restorations."""

import numpy as np
import pandas as pd

from t5peek.evaluation.intervals import compute_t_interval
from t5peek.nn.config import STACKS
from t5peek.studies.causal_tracing.peaks import find_tied_rows

_STRONGEST = "the feed-forward output that matters most"


def describe_fact(peaks: pd.DataFrame) -> str:
    """Returns where one fact is recalled and read, from its rows `peaks` of `TraceResult.peaks`."""
    leaders = peaks[peaks["is_tied"]].sort_values("recovered", ascending=False, kind="stable")
    stronger, weaker = (rows for _, rows in leaders[leaders["state"] == "feed_forward"].groupby("stack", sort=False))
    if weaker["is_tied_across_stacks"].iloc[0]:
        location = (
            f"cannot be assigned to one stack: {_describe_location(stronger)} recovers {_format_best(stronger)} of the "
            f"lost log-probability, and {_describe_location(weaker)} {_format_best(weaker)}."
        )
    else:
        location = (
            f"is in {_describe_location(stronger)}, and recovers {_format_best(stronger)} of the lost log-probability. "
            f"The best in the {weaker['stack'].iloc[0]} recovers {_format_best(weaker)}."
        )
    heads = leaders[leaders["state"] == "cross_heads"]
    head_names = " or ".join(f"layer {layer}, {role}" for layer, role in heads[["layer", "role"]].to_numpy())
    return (
        f"Over {leaders['draws'].max():,} draws of noise, {_STRONGEST} {location} The decoder reads the fact most "
        f"through cross-attention {head_names}: {_format_best(heads)}. Brackets are 95% intervals over the draws."
    )


def get_stack_peaks(peaks: pd.DataFrame) -> pd.DataFrame:
    """Returns `recovered` of the strongest feed-forward output in `peaks`, by fact (rows) and stack (columns)."""
    rows = peaks[(peaks["state"] == "feed_forward") & peaks["is_tied"]]
    return rows.pivot_table(index="example", columns="stack", values="recovered", aggfunc="max")[list(STACKS)]


def describe_facts(peaks: pd.DataFrame, effects: pd.DataFrame, *, draws_conclusion: bool) -> str:
    """Compares the stacks over several facts.

    Args:
        peaks: `TraceResult.peaks`.
        effects: `TraceResult.table`.
        draws_conclusion: Whether to name the stronger stack and its layers, if the facts determine them.

    Returns:
        The finding.
    """
    by_stack = get_stack_peaks(peaks)
    means = [
        f"{_format_percentages(*compute_t_interval(by_stack[stack].to_numpy()))} in the {stack}" for stack in STACKS
    ]
    finding = f"A fact's strongest feed-forward output recovers on average {' and '.join(means)}."
    if not draws_conclusion:
        return finding
    gap = compute_t_interval((by_stack["encoder"] - by_stack["decoder"]).to_numpy())
    if not (gap.low > 0 or gap.high < 0):
        return f"{finding} These facts cannot tell the two stacks apart."

    stack = "encoder" if gap.value > 0 else "decoder"
    method = effects["method"].iloc[0]
    rows = effects[(effects["method"] == method) & (effects["stack"] == stack) & (effects["state"] == "feed_forward")]
    by_fact = rows.pivot_table(index=["role", "layer"], columns="example", values="recovered")
    by_fact = by_fact[2 * by_fact.count(axis=1) >= by_fact.shape[1]]  # a role that few facts have has a noisy mean
    role = by_fact.index[int(by_fact.mean(axis=1).argmax())][0]
    layers = _describe_layers(find_tied_rows(by_fact.loc[[role]].dropna(axis=1).to_numpy()))
    qualifier = ", by the first-order estimates" if method == "first_order" else ""
    return f"{finding} So {_STRONGEST} is in the {stack}. On average it is in {layers} ({role}){qualifier}."


def _describe_location(tied_rows: pd.DataFrame) -> str:
    tokens = dict.fromkeys(f"{token!r} ({role})" for token, role in tied_rows[["token", "role"]].to_numpy())
    return f"{tied_rows['stack'].iloc[0]} {_describe_layers(tied_rows['layer'].to_numpy())} at {' or '.join(tokens)}"


def _describe_layers(tied_layers: np.ndarray) -> str:
    *earlier, last = np.unique(tied_layers).tolist()
    if not earlier:
        return f"layer {last}"
    return f"layers {earlier[0]} to {last} ({', '.join(map(str, earlier))} and {last} cannot be told apart)"


def _format_best(tied_rows: pd.DataFrame) -> str:
    return _format_percentages(*tied_rows[["recovered", "recovered_low", "recovered_high"]].to_numpy()[0])


def _format_percentages(value: float, low: float, high: float) -> str:
    return f"{value:.0%}" if np.isnan(low) else f"{value:.0%} ({100 * low:.0f} to {100 * high:.0f})"
