import itertools

import numpy as np
import pandas as pd

from t5peek.studies.corpus_effects import plots


def test_effect_plot_has_a_point_and_an_interval_for_each_shortcut_and_predictor():
    keys = itertools.product(plots.SHORTCUT_TITLES, plots.PREDICTOR_TITLES)
    table = pd.DataFrame(keys, columns=["shortcut", "predictor"])
    effects = np.array([0, 1, 2, 3, 4, 5, np.nan, 7, 8])
    for column, values in {"ate": effects, "naive": 10 * effects}.items():
        table[[column, f"{column}_low", f"{column}_high"]] = np.column_stack([values, values - 1, values + 2])
    for column, axes in plots.plot_treatment_effects(table).panels.items():
        expected = table[column].to_numpy().reshape(3, 3).T
        np.testing.assert_array_equal([line.get_xdata() for line in axes.lines[1:]], expected)
        np.testing.assert_array_equal(
            np.array(axes.collections[1].get_segments())[..., 0], expected[1, :, None] + [-1, 2]
        )
        assert [(text.get_text(), text.get_position()[1]) for text in axes.texts] == [("no estimate", 2)]


def test_diagram_has_arrows_from_strata_to_treatment_and_from_both_to_outcome():
    panels = plots.plot_causal_diagram().panels
    assert list(panels) == ["cooccurrence", "pattern_preference", "memorisation"]
    for axes in panels.values():
        nodes = {text.get_position(): text.get_text()[0] for text in axes.texts[:3]}
        assert [nodes[arrow.xyann] + nodes[arrow.xy] for arrow in axes.texts[3:]] == ["zT", "zY", "TY"]


def test_count_plot_shows_how_many_items_reach_each_count():
    counts = pd.DataFrame({"kind": ["subject_object"] * 4 + ["sentence"], "count": [1, 1, 3, 7, 2]})
    lines = plots.plot_count_distribution(counts).axes[0].lines
    assert [line.get_xydata().tolist() for line in lines] == [[[1, 4], [3, 2], [7, 1]], [], [[2, 1]]]
