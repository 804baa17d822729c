import dataclasses

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import t5peek
from t5peek import gradients, studies
from t5peek.data import entities
from t5peek.nn.sublayers import SUBLAYERS, SublayerId
from t5peek.studies.gradient_maps.plots import plot_gradient_means
from t5peek.studies.gradient_maps.report import build_report
from t5peek.studies.gradient_maps.type_controls import compute_type_agreement, shuffle_types
from tests import reference_t5, tiny
from tests.commands import run_command

EXAMPLES = tiny.make_examples(3)


def compute_maps(model, examples=EXAMPLES):
    return studies.gradients(model, tiny.to_questions(examples), type_shuffle=False, type_agreement=False)


@pytest.fixture(scope="module")
def result(tiny_model):
    return compute_maps(tiny_model)


@pytest.fixture(scope="module")
def typed_result(tiny_model):
    pairs = zip(tiny.to_questions(EXAMPLES), [None, "GPE", "DATE"], strict=True)
    return studies.gradients(tiny_model, [dataclasses.replace(example, type=label) for example, label in pairs])


def test_maps_match_definition(tiny_model, result):
    weights = tiny.make_weights()
    by_example = [reference_t5.compute_gradients(weights, tiny.ONES, *example, tiny.CONFIG)[0] for example in EXAMPLES]
    unchunked = compute_maps(tiny.with_device_profile(tiny_model, max_chunk_elements=1))
    assert len(result.table) == 4 * 64 + 3 * 5
    for row in pd.concat([result.table, unchunked.table]).itertuples():
        name = f"{SublayerId(SUBLAYERS[row.sublayer], row.layer).weight_prefix}/{row.matrix}"
        head = slice(None) if pd.isna(row.head) else row.head
        index = np.s_[:, head] if row.matrix == "o" else head
        entries = np.abs([np.asarray(gradient[name])[index] for gradient in by_example])
        expected = entries.mean(), (entries * np.abs(weights[name][index])).mean()
        assert (row.gradient, row.scaled) == pytest.approx(expected, rel=1e-4)
    for (measure, matrix), mean in result.maps.means.set_index(["measure", "matrix"])["mean"].items():
        assert mean == pytest.approx(result.table.loc[result.table["matrix"] == matrix, measure].mean())


def test_rescaling_q_against_k_changes_only_raw_gradient(tiny_model, result):
    rescaled = tiny.with_weights(tiny_model, tiny.make_rescaled_weights(3))
    ids = np.arange(2, 22).reshape(2, 10)
    np.testing.assert_allclose(rescaled.logits(ids, ids), tiny_model.logits(ids, ids), atol=1e-4)
    table = compute_maps(rescaled).table
    np.testing.assert_allclose(table["scaled"], result.table["scaled"], rtol=1e-3)
    factors = table["matrix"].map({"q": 1 / 3, "k": 3}).fillna(1)
    np.testing.assert_allclose(table["gradient"], factors * result.table["gradient"], rtol=1e-3)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["GPE", "DATE", "PERSON", None]), min_size=1, max_size=12), st.integers(0, 9))
def test_shuffle_assigns_another_type_independently_of_order(types, seed):
    rows = [{"question": f"Who is {n}?", "answer": f"a{n}", "type": label} for n, label in enumerate(types)]
    questions = t5peek.questions(rows)
    replacements = shuffle_types(questions, seed)
    assert list(replacements) == [index for index, label in enumerate(types) if label and set(types) - {label, None}]
    assert all(types[other] not in (None, types[own]) for own, other in replacements.items())
    last = len(types) - 1
    assert {last - own: last - other for own, other in shuffle_types(questions[::-1], seed).items()} == replacements


def test_shuffled_maps_use_swapped_targets(tiny_model, typed_result):
    swapped = [(EXAMPLES[1].inputs, EXAMPLES[2].target), (EXAMPLES[2].inputs, EXAMPLES[1].target)]
    pd.testing.assert_frame_equal(typed_result.shuffled.table, compute_maps(tiny_model, swapped).table)
    assert typed_result.shuffled.questions["example"].tolist() == [1, 2, 1, 2]


def test_type_agreement_and_chance_level():
    predictions = pd.DataFrame(
        {
            "target_type": ["GPE", "GPE", "DATE", "DATE", None],
            "prediction_type": ["GPE", "DATE", "DATE", None, None],
            "correct": [True, False, False, False, True],
        }
    )
    table = compute_type_agreement(predictions)
    np.testing.assert_allclose(table[["count", "same_type", "chance"]], [[4, 50, 37.5], [3, 100 / 3, 400 / 9]])


@pytest.mark.slow
def test_spacy_assigns_answer_types(tiny_model, pipeline):
    questions = [("Who?", "Barack Obama"), ("Where?", "france"), ("When?", "4 July 1776"), ("What?", "bread")]
    result = studies.gradients(tiny_model, questions, spacy=pipeline, max_answer_tokens=4)
    assert result.predictions["target_type"].fillna("").tolist() == ["PERSON", "GPE", "DATE", ""]
    assert result.shuffled.questions["example"].nunique() == result.agreement["count"][0] == 3
    assert {"shuffled_gradients.csv", "type_agreement.csv", "predictions.jsonl"} < build_report(result).tables.keys()


def test_command_skips_types_without_pipeline(tiny_directory, tmp_path, monkeypatch, capsys, skip_figure_rendering):
    monkeypatch.setattr(entities, "DEFAULT_PIPELINE", "xx_absent_sm")
    (tmp_path / "questions.csv").write_text("question,answer\nWho?,me\nWhere?,here\n")
    macros = {"MODEL": tiny_directory, "TASK": tmp_path / "questions.csv", "TARGET": "first"}
    assert run_command(gradients, **macros, OUTPUT_DIR=tmp_path / "default") == 0
    assert "Warning: The type shuffle and type agreement were skipped" in capsys.readouterr().out
    assert run_command(gradients, **macros, TYPE_SHUFFLE=True, OUTPUT_DIR=tmp_path / "required") == 2
    assert "Cannot load the spaCy pipeline" in capsys.readouterr().err


def test_map_plot_shows_every_value_on_one_scale_per_measure(result):
    panels = result.plot().panels
    assert len(panels) == 2 * (3 * 4 + 2)
    for measure in ("gradient", "scaled"):
        images = {name: axes.images[0] for name, axes in panels.items() if name.startswith(measure)}
        assert len({(image.norm.vmin, image.norm.vmax) for image in images.values()}) == 1
        for row in result.table.to_dict("records"):
            if pd.isna(row["head"]):
                name, column = row["sublayer"], ["wi", "wi_linear", "wo"].index(row["matrix"])
            else:
                name, column = f"{row['sublayer']}_{row['matrix']}", row["head"]
            assert images[f"{measure}_{name}"].get_array()[row["layer"], column] == row[measure]


def test_means_plot_shows_each_mean_with_its_interval(typed_result):
    means = typed_result.means
    assert means["targets"].unique().tolist() == ["gold", "typed", "shuffled"]
    for measure, axes in plot_gradient_means(means).panels.items():
        rows = means[means["measure"] == measure]
        assert [bar.get_height() for bar in axes.patches] == rows["mean"].tolist()
        intervals = np.concatenate([lines.get_segments() for lines in axes.collections])[..., 1]
        np.testing.assert_allclose(intervals, rows[["mean_low", "mean_high"]])


def test_gold_and_shuffled_maps_share_scales(typed_result):
    figures = build_report(typed_result).figures
    gold, shuffled = (figures[name].panels["scaled_cross_q"].images[0] for name in ("gradients", "shuffled"))
    assert gold.norm.vmax == shuffled.norm.vmax
    assert (gold.get_array() != shuffled.get_array()).all()
