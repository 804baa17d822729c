import dataclasses

import numpy as np
import pandas as pd
import pytest

from t5peek import importance, studies
from t5peek.studies.unit_importance.plots import plot_divergences
from t5peek.studies.unit_importance.report import build_report, describe_scored_counts
from tests import tiny
from tests.commands import read_summary, run_command


@pytest.mark.usefixtures("skip_figure_rendering")
def test_command_writes_the_studys_table(tiny_directory, tiny_model, tmp_path):
    rows = [(example.question, example.target) for example in tiny.make_half_correct_questions(tiny_model)]
    path = tmp_path / "questions.jsonl"
    pd.DataFrame(rows, columns=["question", "answer"]).to_json(path, orient="records", lines=True)
    macros = {"MODEL": tiny_directory, "TASK": path, "MAX_ANSWER_TOKENS": 4, "OUTPUT_DIR": tmp_path / "run"}
    assert run_command(importance, **macros, METHODS="grad_avg,norm,random", SEED=3) == 0
    expected = studies.importance(tiny_model, path, methods=("grad_avg", "norm", "random"), seed=3).table
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "run/importance.csv"), expected, check_dtype=False)
    assert pd.read_csv(tmp_path / "run/agreement.csv")["method"].tolist() == ["grad_avg", "norm"]
    top = expected.loc[expected.query("method == 'grad_avg'")["score"].idxmax()]
    assert (
        f"most important head is head {top['head']} in layer {top['layer']} "
        in read_summary(tmp_path / "run")["finding"]
    )


def test_maps_show_the_scores_and_types_share_one_scale(tiny_model):
    untyped = tiny.to_questions(tiny.make_examples(14))
    questions = [dataclasses.replace(example, type="AB"[index % 2]) for index, example in enumerate(untyped)]
    result = studies.importance(tiny_model, questions, methods=["norm"], by_type=True, min_type_count=3)
    expected = result.table.query("attention == 'cross'")["score"].to_numpy().reshape(3, 8)
    np.testing.assert_allclose(result.plot().panels["norm_cross"].images[0].get_array(), expected)

    content = build_report(result)
    assert content.finding.startswith("Too few questions scored by norm for a conclusion: 14,")
    panels = content.figures["type_maps"].panels
    expected = result.types.table.query("type == 'B' and attention == 'encoder'")["score"].to_numpy().reshape(2, 8)
    np.testing.assert_allclose(panels["B_encoder"].images[0].get_array(), expected)
    assert panels["A_encoder"].images[0].norm is panels["B_encoder"].images[0].norm


def test_random_scores_give_no_conclusion(tiny_model):
    result = studies.importance(tiny_model, tiny.to_questions(tiny.make_examples(3)), methods=["random_neurons"])
    content = build_report(result)
    assert "say nothing of the model" in content.finding
    assert list(content.tables) == ["neurons.csv"]


def test_divergence_plot_puts_similar_types_next_to_each_other():
    positions = {"A": 0, "B": 10, "C": 1}
    rows = [(name, other, max(x - y, 2 * (y - x))) for name, x in positions.items() for other, y in positions.items()]
    divergences = pd.DataFrame(rows, columns=["type", "other", "kl"])
    axes = plot_divergences(divergences).panels["main"]
    names = [label.get_text() for label in axes.get_yticklabels()]
    assert names in (["A", "C", "B"], ["B", "C", "A"])
    expected = divergences.pivot(index="type", columns="other", values="kl").loc[names, names]
    np.testing.assert_array_equal(axes.images[0].get_array(), expected)


def test_scored_counts_are_grouped_by_count():
    assert describe_scored_counts({"attn": 1200, "norm": 1200}) == "1,200 questions"
    expected = "120 questions for attn, norm; 37 questions for fisher"
    assert describe_scored_counts({"attn": 120, "fisher": 37, "norm": 120}) == expected
