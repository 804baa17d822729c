"""The heatmaps of a causal trace, and the curves of the lenses."""

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from t5peek.methods.activation_patching import STATES, State
from t5peek.nn.sublayers import SUBLAYERS
from t5peek.reporting.heatmaps import ColorScale, build_linear_scale, draw_heatmap
from t5peek.reporting.sheet import Sheet
from t5peek.reporting.style import plot_line, set_row_labels
from t5peek.studies.causal_tracing.tables import SUBJECT_ROLES

METHOD_LABELS = {"exact": "exact", "first_order": "first-order estimate"}
_PANELS = (
    *("encoder_residual", "encoder_attention", "encoder_feed_forward", "decoder_cross_heads"),
    *("decoder_residual", "decoder_attention", "decoder_feed_forward", "decoder_cross_attention"),
)
_MIN_COLOR_LIMIT = 0.05


def plot_trace(effects: pd.DataFrame) -> Sheet:
    """Draws `recovered` for each state, by layer and token.

    The residual streams share one colour scale, and all sublayer outputs and heads share another. A stream carries the
    sum of all earlier outputs, so on its scale no single output would be visible.

    Args:
        effects: One method's rows of `TraceResult.table` for one question, or of `TraceResult.average`.

    Returns:
        A sheet with a panel `STACK_STATE` for each state. An asterisk marks the subject's tokens.
    """
    is_residual = effects["state"] == "residual"
    token_counts = effects[is_residual].groupby("stack")["place"].nunique()
    heights = [max(token_counts["encoder"], 10), max(token_counts["decoder"], 4)]
    sheet = Sheet(13, 2 + 0.22 * sum(heights))
    panels = sheet.add_panels(_PANELS, columns=4, height_ratios=heights)
    for label, group in (("a residual stream", effects[is_residual]), ("a sublayer or head", effects[~is_residual])):
        scale = build_linear_scale(group["recovered"], is_diverging=True, min_limit=_MIN_COLOR_LIMIT)
        group_panels = []
        for (stack, name), rows in group.groupby(["stack", "state"], sort=False):
            group_panels.append(panels[f"{stack}_{name}"])
            _draw_state(group_panels[-1], STATES[stack, name], rows, scale)
        sheet.add_colorbar(group_panels, f"Recovered by {label}", format=PercentFormatter(1), aspect=30)
    method = METHOD_LABELS[effects["method"].iloc[0]]
    sheet.suptitle(f"Share of the answer's lost log-probability that restoring one state recovers ({method})")
    return sheet


def _draw_state(axes: Axes, state: State, rows: pd.DataFrame, scale: ColorScale) -> None:
    draw_heatmap(axes, rows.pivot(index="place", columns="layer", values="recovered"), scale)
    title = SUBLAYERS[state.sublayer].title
    if state.is_per_head:
        title += ", by head"
        axes.set_ylabel("Head")
        axes.invert_yaxis()
    else:
        tokens = rows.drop_duplicates("place").sort_values("place")
        labels = tokens["role"]
        if "token" in tokens:
            labels = tokens["token"].mask(tokens["role"].isin(SUBJECT_ROLES), tokens["token"] + "*")
        set_row_labels(axes, labels)
        axes.tick_params(labelleft=state.name in ("residual", "attention"))
    if state.name == "residual":
        title = f"{state.stack.capitalize()} residual stream"
    axes.set_title(title, fontsize="medium")
    axes.set_xlabel("Layer")


def plot_lenses(means: pd.DataFrame) -> Sheet:
    """Returns a curve of `probability` with its interval for each `stack` in `means`, by `layer`."""
    sheet = Sheet(6, 3.2)
    axes = sheet.add_panel()
    for index, (stack, rows) in enumerate(means.groupby("stack", sort=False)):
        plot_line(axes, rows["layer"], rows, "probability", f"{stack} lens", index)
    axes.set(xlabel="Layer", ylabel="Probability of the answer", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    sheet.add_legend()
    return sheet
