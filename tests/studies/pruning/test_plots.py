import numpy as np
import pandas as pd

from t5peek.reporting.canvas import render_figure
from t5peek.studies.pruning.plots import plot_pruning_curves


def make_curve_table(round_counts):
    rows = [(method, index / 10, 0.9**index) for method, count in round_counts.items() for index in range(count)]
    table = pd.DataFrame(rows, columns=["method", "fraction", "retained"])
    retained = table["retained"]
    table = table.assign(
        exact_match=30 * retained, f1=40 * retained, target_log_prob=-3 / retained, empty=0.0, capped=1 - retained
    )
    for column in table.columns[2:]:
        table[f"{column}_low"] = table[column] - 0.01
        table[f"{column}_high"] = table[column] + 0.01
    return table.assign(unit="heads")


def test_curves_of_different_lengths_are_drawn_as_percentages():
    panels = plot_pruning_curves(make_curve_table({"grad_avg": 3, "random": 2})).panels
    lines = panels["retained"].lines
    assert [line.get_label() for line in lines] == ["Weight gradient (grad_avg)", "Random"]
    np.testing.assert_allclose(lines[0].get_xydata(), [[0, 100], [10, 90], [20, 81]])
    np.testing.assert_allclose(lines[1].get_xydata(), [[0, 100], [10, 90]])
    actual = [axes.lines[1].get_ydata()[1] for axes in panels.values()]
    np.testing.assert_allclose(actual, [90, 27, 36, -3 / 0.9, 0, 10])


def test_heads_and_neurons_are_drawn_against_parameters():
    curve = make_curve_table({"norm": 2, "norm_neurons": 2})
    curve = curve.assign(unit=["heads", "heads", "neurons", "neurons"], parameters=[0, 2e6, 0, 3e6])
    axes = plot_pruning_curves(curve).panels["capped"]
    assert [list(line.get_xdata()) for line in axes.lines] == [[0, 2], [0, 3]]
    assert axes.get_xlabel() == "Parameters masked (millions)"


def test_model_without_correct_answers_still_has_curves():
    curve = make_curve_table({"attn": 2}).assign(retained=np.nan, retained_low=np.nan, retained_high=np.nan)
    sheet = plot_pruning_curves(curve)
    assert "no correct answer" in sheet.panels["retained"].texts[0].get_text()
    assert b"/Type3" not in render_figure(sheet, "pdf")
