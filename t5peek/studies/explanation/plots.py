"""The figures of `explain_answer`."""

import math

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import SubFigure
from matplotlib.ticker import PercentFormatter

from t5peek.nn.sublayers import HEADS, SUBLAYERS
from t5peek.reporting.heatmaps import ColorScale, build_linear_scale, draw_heatmap
from t5peek.reporting.sheet import Sheet
from t5peek.reporting.style import GRAY, add_note, plot_points, set_row_labels
from t5peek.studies.explanation.findings import METHOD_TITLES, select_outputs
from t5peek.studies.explanation.pairs import ROLES
from t5peek.studies.explanation.tables import TOKEN_MEASURES

_MAX_TOKEN_ROWS = 40
_MAX_HEAD_TICKS = 16
_MIN_RECOVERED_LIMIT = 0.01
_ROW_INCHES = 0.22
_FEED_FORWARD_AFTER = {"encoder": "encoder_ff", "cross": "decoder_ff"}  # shown as a further row of these heads' panel


def plot_logit_attribution(key_attribution: pd.DataFrame) -> Sheet:
    """Returns heatmaps of `key_attribution` by layer and head."""
    sheet = Sheet(9, 4)
    panels = _draw_components(sheet, key_attribution, "attribution")
    sheet.add_colorbar(panels, "Share of the logit")
    sheet.suptitle("Direct attribution of the key token's logit")
    return sheet


def plot_cross_attribution(cross_attribution: pd.DataFrame) -> Sheet:
    """Returns heatmaps of `cross_attribution` by layer and input: the heads' summed shares and mean attention."""
    rows = _select_strongest_inputs(cross_attribution, "attribution")
    sheet = Sheet(10, 2 + _ROW_INCHES * max(_label_inputs(rows).nunique(), 5))
    panels = sheet.add_panels(["attribution", "attention"])
    for column, reduction, title in (
        ("attribution", "sum", "Share of the logit, summed over heads"),
        ("attention", "mean", "Attention, averaged over heads"),
    ):
        grid = _pivot_inputs(rows, column, reduction)
        draw_heatmap(panels[column], grid, build_linear_scale(grid, is_diverging=column == "attribution"))
        set_row_labels(panels[column], grid.index)
        panels[column].set_title(title, fontsize="medium")
        panels[column].set_xlabel("Decoder layer")
        sheet.add_colorbar([panels[column]], column.capitalize())
    sheet.suptitle(f"Cross-attention from the key token to the input{_describe_selection(rows, cross_attribution)}")
    return sheet


def plot_token_attribution(inputs: pd.DataFrame) -> Sheet:
    """Returns a panel for each measure in `inputs`, which is one question's `token_attribution` or that of roles."""
    rows = _select_strongest_inputs(inputs, "integrated_gradients")
    sheet = Sheet(11, 1.6 + _ROW_INCHES * max(len(rows), 5))
    for column, axes in sheet.add_panels(TOKEN_MEASURES, sharey=True).items():
        axes.axvline(0, color=GRAY, linewidth=0.8)
        plot_points(axes, range(len(rows)), rows.reindex(columns=[column, f"{column}_low", f"{column}_high"]), column)
        set_row_labels(axes, _label_inputs(rows))
        axes.set_title(TOKEN_MEASURES[column], fontsize="medium")
        axes.set_xlabel("Share of the key token's logit" if column == "cross_attention" else "Metric (nats)")
    sheet.suptitle(f"Attribution to the input{_describe_selection(rows, inputs)}")
    return sheet


def plot_patching(patching: pd.DataFrame) -> Sheet:
    """Returns heatmaps of one method's rows of `patching`. Outputs and residual streams have a colour scale each."""
    streams = {stack: patching[patching["sublayer"] == f"{stack}_residual"] for stack in ("encoder", "decoder")}
    selected = {stack: _select_strongest_inputs(rows, "recovered") for stack, rows in streams.items()}
    grids = {stack: _pivot_inputs(rows, "recovered", "mean") for stack, rows in selected.items()}
    sheet = Sheet(12, 2 * max(3.8, 1.4 + _ROW_INCHES * max(map(len, grids.values()))))
    title = METHOD_TITLES[patching["method"].iloc[0]]
    groups = sheet.add_groups([f"{title} of heads and feed-forward sublayers", f"{title} of the residual stream"])
    _add_recovered_colorbar(sheet, _draw_components(sheet, select_outputs(patching), "recovered", group=groups[0]))
    values = np.concatenate([grid.to_numpy().ravel() for grid in grids.values()])
    scale = build_linear_scale(values, is_diverging=True, min_limit=_MIN_RECOVERED_LIMIT)
    panels = sheet.add_panels([f"{stack}_residual" for stack in grids], group=groups[1])
    for (stack, grid), axes in zip(grids.items(), panels.values(), strict=True):
        draw_heatmap(axes, grid, scale)
        set_row_labels(axes, grid.index)
        axes.set_title(stack.capitalize() + _describe_selection(selected[stack], streams[stack]), fontsize="medium")
        axes.set_xlabel("Layer that the stream enters")
        axes.set_ylabel("Corrupted question" if stack == "encoder" else "Predicted token")
    _add_recovered_colorbar(sheet, list(panels.values()))
    return sheet


def plot_paths(patching: pd.DataFrame) -> Sheet:
    """Returns a row of heatmaps of the senders for each receiver in the path patching rows `patching`."""
    receivers = patching["receiver"].unique().tolist()
    sheet = Sheet(9, 3.8 * len(receivers))
    groups = sheet.add_groups([f"Path patching from each sender to {receiver}" for receiver in receivers])
    for receiver, group in zip(receivers, groups, strict=True):
        rows = patching[patching["receiver"] == receiver]
        if rows["sublayer"].isin(list(SUBLAYERS)).any():
            _add_recovered_colorbar(sheet, _draw_components(sheet, rows, "recovered", group=group, prefix=receiver))
        else:
            axes = sheet.add_panels([receiver], group=group)[receiver]
            add_note(axes, f"The only sender is the embedding, which recovers {rows['recovered'].iloc[0]:.1%}.")
            axes.set(xticks=[], yticks=[])
    return sheet


def _draw_components(
    sheet: Sheet, rows: pd.DataFrame, column: str, *, group: SubFigure | None = None, prefix: str = ""
) -> list[Axes]:
    """Adds a panel for each kind of attention in `rows`, on one colour scale, and returns the panels."""
    rows = rows[rows["sublayer"].isin(list(SUBLAYERS))]
    min_limit = _MIN_RECOVERED_LIMIT if column == "recovered" else 0
    scale = build_linear_scale(rows[column], is_diverging=True, min_limit=min_limit)
    names = [sublayer.name for sublayer in HEADS.sublayers if (rows["sublayer"] == sublayer.name).any()]
    panels = list(sheet.add_panels([f"{prefix} {name}".strip() for name in names], group=group).values())
    for name, axes in zip(names, panels, strict=True):
        _draw_heads(axes, rows, name, column, scale)
    return panels


def _draw_heads(axes: Axes, rows: pd.DataFrame, sublayer: str, column: str, scale: ColorScale) -> None:
    grid = rows[rows["sublayer"] == sublayer].pivot(index="head", columns="layer", values=column).astype(float)
    head_count = len(grid)
    ticks = {head: str(head) for head in range(0, head_count, math.ceil(head_count / _MAX_HEAD_TICKS))}
    title = SUBLAYERS[sublayer].title
    feed_forward = rows[rows["sublayer"] == _FEED_FORWARD_AFTER.get(sublayer)]
    if not feed_forward.empty:
        grid.loc[head_count] = feed_forward.set_index("layer")[column]
        ticks[head_count] = "FF"
        title += ", and feed-forward"
        axes.axhline(head_count - 0.5, color=GRAY, linewidth=0.8)
    draw_heatmap(axes, grid, scale)
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.set(xlabel="Layer", ylabel="Head", ylim=(len(grid) - 0.5, -0.5))
    axes.set_title(title, fontsize="medium")


def _add_recovered_colorbar(sheet: Sheet, panels: list[Axes]) -> None:
    sheet.add_colorbar(panels, "Recovered", format=PercentFormatter(1))


def _has_positions(rows: pd.DataFrame) -> bool:
    return "position" in rows and bool(rows["position"].notna().all())


def _label_inputs(rows: pd.DataFrame) -> pd.Series:
    if not _has_positions(rows):
        return rows["role"]
    positions = rows["position"].astype(str)
    return rows["token"] + " (" + positions + ")" if "token" in rows else positions


def _pivot_inputs(rows: pd.DataFrame, column: str, reduction: str) -> pd.DataFrame:
    """Returns `column` by input and layer, with the inputs in their order in the text."""
    order = rows["position"] if _has_positions(rows) else rows["role"].map(ROLES.index)
    labeled = rows.assign(label=_label_inputs(rows), order=order)
    return labeled.groupby(["order", "label", "layer"])[column].agg(reduction).unstack().droplevel("order")


def _select_strongest_inputs(rows: pd.DataFrame, column: str) -> pd.DataFrame:
    if not _has_positions(rows):
        return rows
    strengths = rows[column].abs().groupby(rows["position"]).sum()
    return rows[rows["position"].isin(strengths.nlargest(_MAX_TOKEN_ROWS).index)]


def _describe_selection(selected: pd.DataFrame, rows: pd.DataFrame) -> str:
    return "" if len(selected) == len(rows) else f" (the {_MAX_TOKEN_ROWS} strongest tokens)"
