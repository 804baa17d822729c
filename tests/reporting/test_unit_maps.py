import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.colors import LogNorm, SymLogNorm

from t5peek.data import Example
from t5peek.methods.importance.method_spec import format_method_label
from t5peek.reporting.canvas import render_figure
from t5peek.reporting.content import Section
from t5peek.reporting.explorer import build_pruning_explorer, build_score_explorer
from t5peek.reporting.heatmaps import build_linear_scale, build_score_scale
from t5peek.reporting.unit_maps import add_map_pages, build_round_scale, plot_unit_maps

HEAD_COUNT = 28


def make_head_table(scores, method="grad_avg"):
    """Returns 4 heads in each of 3 encoder layers and 2 decoder layers. `scores` is repeated to fill the table."""
    layers = [("encoder", 0), ("encoder", 1), ("encoder", 2), *itertools.product(["decoder", "cross"], range(2))]
    rows = [(*layer, head) for layer in layers for head in range(4)]
    table = pd.DataFrame(rows, columns=["attention", "layer", "head"])
    return table.assign(method=method, score=np.resize(scores, HEAD_COUNT))


def make_rounds(rounds):
    return pd.array(np.resize(rounds, HEAD_COUNT), dtype="Int64")


def get_images(sheet):
    return [axes.images[0] for axes in sheet.panels.values()]


def compute_luminance(image):
    return image.to_rgba(image.get_array())[..., :3] @ [0.2126, 0.7152, 0.0722]


def test_each_head_is_drawn_at_its_layer_and_index_for_any_row_order():
    table = make_head_table(np.arange(1.0, HEAD_COUNT + 1))
    shuffled = pd.concat(rows.sample(frac=1, random_state=0) for _, rows in table.groupby("attention", sort=False))
    sheet = plot_unit_maps(shuffled)
    encoder, decoder, cross = (image.get_array() for image in get_images(sheet))
    assert encoder.tolist() == np.arange(1, 13).reshape(3, 4).tolist()
    assert decoder.tolist() == np.arange(13, 21).reshape(2, 4).tolist()
    assert cross.tolist() == np.arange(21, 29).reshape(2, 4).tolist()
    assert list(sheet.panels) == ["grad_avg_encoder", "grad_avg_decoder", "grad_avg_cross"]
    assert sheet.subfigs[0].get_suptitle() == format_method_label("grad_avg")


def test_neurons_are_sorted_within_each_layer():
    table = pd.DataFrame({"layer": [0, 0, 0, 1, 1, 1], "neuron": [0, 1, 2] * 2, "score": [3, 1, 2, None, 5, 4]})
    [image] = get_images(plot_unit_maps(table.assign(method="fisher_neurons", sublayer="encoder_ff")))
    assert image.get_array().tolist() == [[1, 2, 3], [4, 5, None]]


def test_color_scale_depends_on_score_distribution():
    wide = get_images(plot_unit_maps(make_head_table(np.logspace(-6, -3, HEAD_COUNT))))[0].norm
    signed = get_images(plot_unit_maps(make_head_table(np.linspace(-1, 5, HEAD_COUNT))))[0].norm
    assert isinstance(wide, LogNorm)
    assert isinstance(signed, SymLogNorm)
    assert signed(0.0) == pytest.approx(0.5)


@pytest.mark.parametrize("scores", [[1, 2, 3, 4], [1e-4, 1e-3, 1e-2, 1], [-5, -0.1, 0.1, 5]])
def test_higher_score_is_darker(scores):
    luminance = compute_luminance(get_images(plot_unit_maps(make_head_table(scores)))[0])
    assert (np.diff(luminance) < 0).all()


@settings(derandomize=True, max_examples=8, deadline=None)
@given(st.lists(st.sampled_from([0.0, 1e-30, -1e-9, 1e-4, 1.0, 3e8]), min_size=1, max_size=3))
def test_every_score_has_color(scores):
    sheet = plot_unit_maps(make_head_table(scores, method=r"$\oops$"))
    render_figure(sheet, "png")
    for image in get_images(sheet):
        shades = image.norm(image.get_array())
        assert not np.ma.is_masked(shades)
        assert -1e-9 <= shades.min() <= shades.max() <= 1 + 1e-9


@pytest.mark.parametrize(("order", "darkest_round"), [("most", 1), ("least", 3)])
def test_round_of_most_important_heads_is_darkest(order, darkest_round):
    table = make_head_table(1.0).assign(pruned_round=make_rounds([1, 2, 3]))
    image = get_images(plot_unit_maps(table, "pruned_round", scale=build_round_scale(table["pruned_round"], order)))[0]
    assert image.get_array().flat[compute_luminance(image).argmin()] == darkest_round
    assert image.axes.patch.get_hatch() is None


def test_round_map_shows_first_seed_and_hatches_heads_never_masked():
    table = make_head_table(1.0, method="random")
    rounds = make_rounds([1, 2, None, 0])
    table = pd.concat([table.assign(seed=5, pruned_round=rounds), table.assign(seed=6, pruned_round=rounds[::-1])])
    sheet = plot_unit_maps(table, "pruned_round", scale=build_round_scale(table["pruned_round"], "most"))
    encoder = get_images(sheet)[0]
    assert encoder.get_array().tolist() == [[1, 2, None, None]] * 3
    assert encoder.axes.patch.get_hatch()
    assert encoder.cmap.get_bad()[3] == 0
    assert sheet.subfigs[0].get_suptitle().endswith("seed 5")
    with pytest.raises(ValueError, match="build_round_scale"):
        plot_unit_maps(table, "pruned_round")


def test_linear_scale_covers_all_panels():
    norm = build_linear_scale([[0.11, -0.2], [1.4, np.nan]], is_diverging=True).norm
    assert (norm.vmin, norm.vmax) == (-1.4, 1.4)
    assert build_linear_scale([0.01], min_limit=0.05).norm.vmax == 0.05
    assert build_linear_scale([np.nan]).norm.vmax == 1


def test_methods_continue_on_further_pages_with_shared_scale():
    table = pd.concat(make_head_table(index + 1.0, method=f"type {index}") for index in range(7))
    figures = {}
    scale = build_score_scale(table["score"])
    sections = add_map_pages(figures, Section("Maps", figure="maps"), table, scale=scale, format_title=str)
    assert [(section.title, section.figure) for section in sections] == [("Maps", "maps"), ("", "maps_2")]
    assert [len(sheet.subfigs) for sheet in figures.values()] == [6, 1]
    norms = [image.norm for sheet in figures.values() for image in get_images(sheet)]
    assert {(norm.vmin, norm.vmax) for norm in norms} == {(1, 7)}


def test_score_explorer_has_shape_and_rounded_scores():
    data = build_score_explorer(make_head_table([0.123456, np.nan])).explorer
    assert [sublayer["layerCount"] for sublayer in data["sublayers"]] == [3, 2, 2]
    assert data["headCount"] == 4
    assert data["methods"] == [{"label": format_method_label("grad_avg"), "rounds": [], "scores": [0.1235, None] * 14}]


def test_pruning_explorer_lists_lost_answers_first():
    curve = pd.DataFrame({"method": "grad_avg", "fraction": [0, 0.1]})
    heads = make_head_table(1.0).assign(seed=0, pruned_round=make_rounds([1, None]))
    predictions = pd.DataFrame({"method": "grad_avg", "seed": 0, "prediction": list("xbcayc")})
    predictions["correct"] = predictions["prediction"].isin(list("abc"))
    examples = [Example(f"{answer}?", (answer,)) for answer in "abc"]
    data = build_pruning_explorer(curve, heads, predictions, examples).explorer
    [method] = data["methods"]
    expected_rows = [[1, "b", "y", "lost"], [0, "x", "a", "gained"]]
    assert method["rounds"] == [{"label": "1 (10% masked)", "changedCount": 2, "rows": expected_rows}]
    assert method["prunedRounds"] == [1, None] * 14
    assert data["questions"] == {0: ["a?", "a"], 1: ["b?", "b"]}
