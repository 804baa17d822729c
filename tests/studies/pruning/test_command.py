import json

import pandas as pd
import pytest

from t5peek import UserError, export, prune
from t5peek.studies.pruning.stored_run import PruningRun
from tests.commands import read_summary, run_command

pytestmark = pytest.mark.usefixtures("skip_figure_rendering")


def write_questions(path, questions):
    path.write_text("".join(json.dumps({"question": row.question, "answer": row.answers}) + "\n" for row in questions))
    return path


@pytest.fixture
def macros(tiny_directory, questions, tmp_path):
    task = write_questions(tmp_path / "questions.jsonl", questions)
    return {"MODEL": tiny_directory, "TASK": task, "MAX_ANSWER_TOKENS": 4, "STEP": 0.25, "OUTPUT_DIR": tmp_path / "run"}


def test_command_writes_the_curve_and_the_lost_answers(macros, tiny_model, questions):
    assert run_command(prune, "--gin_file=mif.gin", **macros, RANDOM_SEEDS=2) == 0
    directory = macros["OUTPUT_DIR"]
    curve = pd.read_csv(directory / "curve.csv")
    expected = [[method, index] for method in ("grad_avg", "random") for index in range(3)]
    assert curve[["method", "round"]].values.tolist() == expected
    assert curve.loc[0, ["pruned", "fraction", "exact_match", "retained"]].tolist() == pytest.approx([0, 0, 50, 1])
    assert curve.loc[0, ["retained_low", "retained_high"]].isna().all()
    assert curve.loc[1, "retained_high"] < 1
    assert len(pd.read_json(directory / "lost.jsonl", lines=True)) == round(12 * (1 - curve.loc[2, "retained"]))
    page = (directory / "report.html").read_text()
    assert "Too few known answers for a conclusion: 12," in page
    assert f"keeps {12 * curve.loc[1, 'retained']:.0f} of those 12" in page
    assert "scored and evaluated on the same questions" in page
    assert "Answers lost under grad_avg" in page

    assert PruningRun.open(str(directory), None).method == "grad_avg"
    run = PruningRun.open(str(directory), "random")
    model, mask = run.get_round(1).apply_to(tiny_model)
    stored = pd.read_json(directory / "predictions.jsonl", lines=True, dtype=False)
    expected = stored.query("method == 'random' and seed == 0 and round == 1")["prediction"].tolist()
    assert model.answer([example.question for example in questions], mask=mask, max_answer_tokens=4) == expected
    with pytest.raises(UserError, match="no ROUND 3"):
        run.get_round(3)
    with pytest.raises(UserError, match="Use one of grad_avg, random"):
        PruningRun.open(str(directory), "norm")


@pytest.mark.parametrize("ablation", ["mean", "resample"])
def test_stored_round_repeats_its_ablation_and_is_not_exported(macros, tiny_model, questions, ablation, capsys):
    assert run_command(prune, **macros, METHODS="random", RANDOM_SEEDS=1, MAX_PRUNED=0.25, ABLATION=ablation) == 0
    directory = macros["OUTPUT_DIR"]
    assert f"masked by {ablation} ablation" in read_summary(directory)["finding"]
    pruned_round = PruningRun.open(str(directory), None).get_round(1)
    texts = [example.question for example in questions]
    stored = pd.read_json(directory / "predictions.jsonl", lines=True, dtype=False).query("round == 1")
    answers = pruned_round.build_ablated_model(tiny_model).answer(texts, max_answer_tokens=4)
    assert answers == stored["prediction"].tolist()
    assert answers != tiny_model.answer(texts, mask=pruned_round.apply_to(tiny_model)[1], max_answer_tokens=4)
    assert run_command(export, RUN=directory, OUTPUT_DIR=directory.parent / "model") == 2
    assert f"has ABLATION={ablation}, which a model without" in capsys.readouterr().err


def test_run_stored_without_the_ablation_macro_is_a_zero_ablation_run(macros, capsys):
    macros |= {"METHODS": "random", "RANDOM_SEEDS": 1, "MAX_PRUNED": 0.25}
    assert run_command(prune, **macros) == 0
    directory = macros["OUTPUT_DIR"]
    for path in (*directory.rglob("run.json"), directory / "summary.json"):
        content = json.loads(path.read_text())
        del content.get("settings", content)["ABLATION"]
        path.write_text(json.dumps(content))
    assert PruningRun.open(str(directory), None).ablation == "zero"
    assert run_command(prune, **macros, ABLATION="mean") == 2
    assert "ABLATION was 'zero', is 'mean'" in capsys.readouterr().err
    assert run_command(prune, **macros) == 0


def test_model_without_correct_answers_is_reported(macros, questions, tmp_path):
    macros["SCORE_TASK"] = macros["TASK"]
    macros["TASK"] = write_questions(tmp_path / "unknown.jsonl", questions[1::2])
    assert run_command(prune, **macros, MAX_PRUNED=0.25, RANDOM_SEEDS=1) == 0
    assert "answers none of these questions correctly" in read_summary(macros["OUTPUT_DIR"])["finding"]
    assert "retained_unseen" in pd.read_csv(macros["OUTPUT_DIR"] / "curve.csv")


def test_roles_macro_runs_the_role_study(macros, capsys):
    assert run_command(prune, **macros, ROLES="decoder", MAPS="other") == 2
    assert "ROLES ranks by grad_avg, and uses no MAPS" in capsys.readouterr().err
    assert run_command(prune, **macros, ROLES="decoder") == 0
    summary = read_summary(macros["OUTPUT_DIR"])
    assert "roles.csv" in summary["files"]
    assert "curve.csv" not in summary["files"]
    assert summary["finding"].endswith("for decoder.")
