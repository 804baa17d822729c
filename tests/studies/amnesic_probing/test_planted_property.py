"""The command on a hand-built model that provably uses one property, and encodes another without using it."""

import shutil

import numpy as np
import pandas as pd
import pytest

import t5peek
from t5peek import amnesic
from t5peek.studies.amnesic_probing import plots
from t5peek.studies.amnesic_probing.tables import mask_inconclusive_effects
from tests import tiny
from tests.checkpoints.writers import write_hugging_face
from tests.commands import read_summary, run_command


def write_planted_inputs(directory, tokenizer):
    """Writes a model and `sentences.tsv`, in which the second word is labelled with two properties of the first.

    No sublayer adds anything, so a decoder state is the previous token's embedding. That has each property in its own
    dimensions. The output matrix reads only those of `used`, which determines the second word.
    """
    words = [piece[1:] for piece in tokenizer.list_pieces()[:150] if piece[0] == "▁" and piece[1:].isalpha()]
    ids = {
        word: tokens[0] for word, tokens in zip(words, tokenizer.encode_words(words), strict=True) if len(tokens) == 1
    }
    first_words = list(ids)[2:22]
    second_words = list(ids)[:2]
    weights = tiny.make_weights()
    for name, value in weights.items():
        if name.endswith(("/o", "/wo", "output", "embedding")):
            value[:] = 0
    weights["decoder/final_norm"][:] = 1
    for index, word in enumerate(first_words):
        weights["embedding"][ids[word], [int(index % 4 == 0), 2 + (index < 4)]] = 1
    weights["output"][[ids[word] for word in second_words], [0, 1]] = 3
    write_hugging_face(directory, tiny.CONFIG, weights)

    rng = np.random.default_rng(0)
    lines = ["word\tused\tencoded"]
    for index in rng.integers(len(first_words), size=400):
        labelled_line = f"{second_words[int(index % 4 == 0)]}\t{index % 4 == 0}\t{index < 4}"
        padding_lines = [f"{word}\t_\t_" for word in rng.choice(first_words, 2)]
        lines += [f"{first_words[index]}\t_\t_", labelled_line, *padding_lines, ""]
    (directory / "sentences.tsv").write_text("\n".join(lines))


@pytest.fixture(scope="module")
def model_directory(tiny_directory, tiny_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("planted")
    shutil.copy(tiny_directory / "spiece.model", directory)
    write_planted_inputs(directory, tiny_model.text.tokenizer)
    return directory


@pytest.fixture(scope="module")
def run_directory(model_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("amnesic")
    macros = {"MODEL": model_directory, "SENTENCES": model_directory / "sentences.tsv", "MODES": "unmasked"}
    macros |= {"GRID_LAYERS": "decoder/final,decoder/0", "SELECTIVITY_STEPS": 150}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("t5peek.reporting.canvas.render_figure", lambda figure, file_format: file_format.encode())
        assert run_command(amnesic, **macros, OUTPUT_DIR=directory) == 0
    return directory


@pytest.fixture(scope="module")
def table(run_directory):
    return pd.read_csv(run_directory / "amnesic.csv")


def test_verdicts_separate_used_from_only_encoded(run_directory, table):
    assert (table[["probe", "accuracy"]] == 100).all(axis=None)
    assert (table["left"] <= 0).all()
    used = table.query("property == 'used'")
    assert used["verdict"].tolist() == ["used"] * 2
    assert (used["erased"] <= used["majority"]).all()
    assert (used["kl"] > 0.1).all()
    assert (used["selectivity"] == 100).all()
    encoded = table.query("property == 'encoded'")
    assert encoded["verdict"].tolist() == ["encoded, with no sign of use"] * 2
    assert (encoded["erased"] == 100).all()
    by_label = pd.read_csv(run_directory / "labels.csv").query("property == 'used' and method == 'inlp'")
    assert np.average(by_label["erased"], weights=by_label["evaluated"]) == pytest.approx(used["erased"].iloc[0])
    expected = f"Unmasked, on {used['evaluated'].iloc[0]} held-out words: the model uses used."
    assert read_summary(run_directory)["finding"] == expected


def test_erasure_affects_later_layers_and_accuracy(run_directory):
    grid = pd.read_csv(run_directory / "grid.csv").set_index(["property", "erased_at", "probed_at"])["probe"]
    assert grid["used", "nowhere", "decoder/final"] == 100
    assert grid["used", "decoder/0", "decoder/final"] < 85
    effects = pd.read_csv(run_directory / "layers.csv").set_index(["property", "layer"])["effect_low"]
    assert effects["used", "decoder/0"] > 0 >= effects["encoded", "decoder/0"]


def test_python_function_agrees_with_command(model_directory, table):
    sentences = t5peek.treebanks(model_directory / "sentences.tsv")
    settings = {"modes": "unmasked", "grid_layers": [], "selectivity_steps": 0}
    result = t5peek.studies.amnesic(t5peek.load(model_directory), sentences, **settings)
    columns = ["property", "method", "erased", "effect_low", "verdict"]
    pd.testing.assert_frame_equal(result.table[columns], table[columns])
    assert result.grid.empty
    assert result.table["selectivity"].isna().all()
    assert list(result.plot().panels) == ["inlp", "leace"]


def test_inconclusive_effects_are_masked():
    rows = [("masked", 30, 29, 3), ("unmasked", 30, 29, 3), ("unmasked", 90, 1, 600), ("unmasked", 90, 90, 0)]
    table = pd.DataFrame(rows, columns=["mode", "accuracy", "rand", "directions"])
    masked = mask_inconclusive_effects(table.assign(effect=0.5, effect_low=0.0, effect_high=1.0))
    assert masked["effect"].notna().tolist() == [True, False, False, False]


def test_accuracy_plot_shows_clean_erased_and_rand(table):
    panels = plots.plot_accuracies(table).panels
    for method, rows in table.groupby("method"):
        axes = panels[method]
        np.testing.assert_allclose([line.get_xdata() for line in axes.lines], rows[["accuracy", "erased", "rand"]].T)
        intervals = np.array(axes.collections[1].get_segments())[..., 0]
        np.testing.assert_allclose(intervals, rows[["erased_low", "erased_high"]])
    assert [label.get_text() for label in panels["inlp"].get_yticklabels()] == ["unmasked: used", "unmasked: encoded"]


def test_probe_plot_shows_effect_against_probe_accuracy(table):
    panels = plots.plot_probe_against_effect(table).panels
    for method, rows in table.groupby("method"):
        _, *points = panels[f"{method}_unmasked"].lines
        assert [point.get_label() for point in points] == ["used", "encoded"]
        np.testing.assert_allclose([point.get_xydata()[0] for point in points], rows[["probe", "effect"]])


def test_layer_plot_shows_effects_in_forward_order(run_directory):
    layers = pd.read_csv(run_directory / "layers.csv")
    axes = plots.plot_layer_effects(layers).panels["unmasked"]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["decoder/0", "decoder/final"]
    expected = {name: rows["effect"].tolist() for name, rows in layers.groupby("property")}
    assert {line.get_label(): list(line.get_ydata()) for line in axes.lines} == expected


def test_grid_plot_shows_probe_accuracy_on_one_scale(run_directory):
    grid = pd.read_csv(run_directory / "grid.csv")
    panels = plots.plot_erasure_grids(grid).panels
    for name, rows in grid.groupby("property"):
        (image,) = panels[f"unmasked: {name}"].images
        clean_first, first_first, first_final, clean_final, final_final = rows["probe"]
        expected = [[clean_first, clean_final], [first_first, first_final], [None, final_final]]
        assert image.get_array().tolist() == expected
        assert (image.norm.vmin, image.norm.vmax) == (0, 100)
