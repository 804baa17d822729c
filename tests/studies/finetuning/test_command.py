import json

import pandas as pd
import pytest

from t5peek import finetune, studies
from t5peek.studies.finetuning.report import build_report
from tests.commands import assert_resumes, run_command

pytestmark = pytest.mark.usefixtures("skip_figure_rendering")


def test_consistency_objective_is_evaluated_on_other_relations_against_a_control(tiny_directory, tmp_path):
    macros = {"MODEL": tiny_directory, "OBJECTIVE": "consistency", "RELATIONS": "continent,language", "LIMIT": 14}
    macros |= {"TRAIN_RELATIONS": "language", "TRAIN_STEPS": 1, "BATCH_SIZE": 1, "CANDIDATES": 2, "PARAPHRASES": 2}
    macros |= {"MAX_ANSWER_TOKENS": 1, "DROPOUT": 0}
    directory = tmp_path / "run"
    assert run_command(finetune, OUTPUT_DIR=directory, **macros) == 0
    relations = pd.read_csv(directory / "relations.csv")
    assert relations[["step", "relation"]].to_numpy().tolist() == [[0, "continent"], [1, "continent"]]

    assert run_command(finetune, OUTPUT_DIR=tmp_path / "control", CONSISTENCY_WEIGHT=0, **macros) == 0
    expected = pd.read_csv(tmp_path / "control/consistency.csv")
    control = pd.read_csv(directory / "control.csv")
    pd.testing.assert_frame_equal(control[expected.columns], expected)
    expected_gains = pd.read_csv(directory / "consistency.csv")["consistency"] - expected["consistency"]
    assert control["consistency_gain"].tolist() == pytest.approx(expected_gains)
    assert "Against the control" in (directory / "report.html").read_text()
    assert_resumes(finetune, directory, tmp_path / "resumed")


def test_jsonl_corpus_is_trained_on_as_its_text_and_gradients_are_mapped(tiny_directory, tiny_model, tmp_path):
    passages = ["Paris is in France.", "Rome is in Italy. It is old."]
    records = [json.dumps({"id": index, "body": text}) for index, text in enumerate(passages)]
    (tmp_path / "corpus.jsonl").write_text("\n".join(records))
    (tmp_path / "questions.csv").write_text("question,answer\nWhy?,no\n")
    options = {"objective": "span_corruption", "sequence_length": 12, "train_steps": 2, "batch_size": 3}
    options |= {"learning_rate": 0.05, "max_answer_tokens": 8, "text_field": "body"}
    macros = {name.upper(): value for name, value in options.items()}
    macros |= {"MODEL": tiny_directory, "TASK": tmp_path / "questions.csv", "CORPUS": tmp_path / "corpus.jsonl"}
    assert run_command(finetune, OUTPUT_DIR=tmp_path / "run", GRADIENT_STEPS=2, **macros) == 0

    expected = studies.finetune(tiny_model, [("Why?", "no")], corpus=passages, **options).losses
    pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "run/losses.csv"), expected, rtol=1e-5)
    from_path = studies.finetune(tiny_model, [("Why?", "no")], corpus=tmp_path / "corpus.jsonl", **options)
    pd.testing.assert_frame_equal(from_path.losses, expected)
    for name in ("gradients.csv", "means.csv", "questions.csv"):
        assert set(pd.read_csv(tmp_path / "run" / name)["step"]) == {2}


def test_gradient_maps_of_all_steps_share_their_color_scales(tiny_model):
    options = {"objective": "span_corruption", "sequence_length": 12, "train_steps": 2, "batch_size": 3}
    options |= {"learning_rate": 0.05, "max_answer_tokens": 8, "gradient_steps": [0, 2]}
    passages = ["Paris is in France.", "Rome is in Italy. It is old."]
    figures = build_report(studies.finetune(tiny_model, [("Why?", "no")], corpus=passages, **options), "run").figures
    for panel in ("gradient_encoder_q", "scaled_encoder_q"):
        first, last = (figures[f"gradients_{step}"].panels[panel].images[0] for step in (0, 2))
        assert first.get_array().max() != last.get_array().max()
        assert first.get_clim() == last.get_clim()


@pytest.mark.parametrize(
    ("macros", "message"),
    [
        ({"OBJECTIVE": "span_corruption"}, "Set CORPUS"),
        ({"CORPUS": "corpus.txt"}, "CORPUS is for OBJECTIVE=span_corruption"),
        ({"TRAIN_RELATIONS": "capital"}, "are for OBJECTIVE=consistency"),
        ({"OBJECTIVE": "consistency", "TRAIN_LIMIT": 3}, "Leave TRAIN_TASK"),
    ],
)
def test_training_data_that_does_not_suit_the_objective_is_rejected(macros, message, tmp_path, capsys):
    assert run_command(finetune, OUTPUT_DIR=tmp_path, **macros) == 2
    assert message in capsys.readouterr().err
