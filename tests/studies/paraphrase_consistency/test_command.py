import pandas as pd
import pytest

import t5peek
from t5peek import consistency, prune
from tests.commands import assert_resumes, run_command

pytestmark = pytest.mark.usefixtures("skip_figure_rendering")
FACTS = {"RELATIONS": "continent", "LIMIT": 14}


@pytest.fixture(scope="module")
def finished_run(tiny_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("consistency")
    assert run_command(consistency, MODEL=tiny_directory, OUTPUT_DIR=directory, **FACTS) == 0
    return directory


def test_run_resumes_and_its_predictions_file_gives_the_same_scores(finished_run, tmp_path):
    assert_resumes(consistency, finished_run, tmp_path / "resumed")
    rows = pd.read_json(finished_run / "predictions.jsonl", lines=True)
    assert list(rows) == ["relation", "subject", "object", "pattern", "prediction"]
    assert len(rows) == 14 * 4
    rows.rename(columns=str.title).to_csv(tmp_path / "predictions.csv", sep=";", index=False)
    assert run_command(consistency, PREDICTIONS=tmp_path / "predictions.csv", OUTPUT_DIR=tmp_path / "scored") == 0
    assert (tmp_path / "scored/relations.csv").read_bytes() == (finished_run / "relations.csv").read_bytes()
    assert_resumes(consistency, tmp_path / "scored", tmp_path / "scored and resumed")


def test_rounds_of_a_pruning_run_are_evaluated_with_their_masks(finished_run, tiny_directory, tiny_model, tmp_path):
    pruning = {"METHODS": "random", "RANDOM_SEEDS": 1, "STEP": 0.5, "LIMIT": 2, "MAX_ANSWER_TOKENS": 4}
    assert run_command(prune, MODEL=tiny_directory, OUTPUT_DIR=tmp_path / "pruned", **pruning) == 0
    assert run_command(consistency, RUN=tmp_path / "pruned", OUTPUT_DIR=tmp_path / "rounds", **FACTS) == 0
    heads = pd.read_csv(tmp_path / "pruned/heads.csv").groupby("attention")["pruned_round"]
    mask = t5peek.HeadMask(**{name: rounds.isna().to_numpy(float).reshape(-1, 8) for name, rounds in heads})
    expected = t5peek.studies.consistency(tiny_model, t5peek.relations(names=["continent"], limit=14), mask=mask)
    actual = pd.read_json(tmp_path / "rounds/predictions.jsonl", lines=True)
    assert actual["prediction"].tolist() == expected.predictions["prediction"].tolist()
    rounds = pd.read_csv(tmp_path / "rounds/rounds.csv")
    assert list(rounds)[:3] == ["round", "fraction", "accuracy"]
    expected_change = expected.table["consistency"][0] - pd.read_csv(finished_run / "relations.csv")["consistency"][0]
    assert rounds["consistency_change"][1] == pytest.approx(expected_change)


@pytest.mark.parametrize(
    ("macros", "message"), [({"PREDICTIONS": "a.csv", "LIMIT": 2}, "Leave LIMIT unset"), ({"ROUNDS": 1}, "Set RUN")]
)
def test_conflicting_inputs_are_rejected(macros, message, tmp_path, capsys):
    assert run_command(consistency, OUTPUT_DIR=tmp_path, **macros) == 2
    assert message in capsys.readouterr().err
