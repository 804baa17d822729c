"""Cloze questions, and text that the vocabulary or the length limit excludes, with T5's real vocabulary."""

import json

import pandas as pd
import pytest

import t5peek
from t5peek import UserError, answer, consistency, importance, studies
from t5peek.common.step_cache import StepCache
from t5peek.data import Fact, Relation
from t5peek.evaluation.evaluator import Evaluator
from t5peek.evaluation.settings import LossSettings
from tests.commands import run_command

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("skip_figure_rendering")]

MODEL = "google-t5/t5-small"
CLOZE = [("People in France speak <extra_id_0>.", "French"), ("Munich is a city in Bavaria, [MASK].", "Germany")]


@pytest.fixture(scope="module")
def model():
    return t5peek.load(MODEL)


def test_answer_to_a_sentinel_is_the_span_after_it(model, recwarn):
    table = studies.answer(model, CLOZE, max_answer_tokens=8).table
    assert table["prediction"].tolist() == ["French", "Germany"] and table["correct"].all()
    assert not table["capped"].any()
    assert model.answer([question for question, _ in CLOZE], max_answer_tokens=8) == ["French", "Germany"]
    assert not [warning for warning in recwarn if warning.category is t5peek.InputWarning]


def test_cloze_targets_and_early_stopping_follow_the_span(model):
    evaluator = Evaluator(model, t5peek.questions(CLOZE), LossSettings(max_answer_tokens=8), StepCache(), "score")
    expected = [f"<extra_id_0> {answer} <extra_id_1>" for _, answer in CLOZE]
    assert evaluator.get_baseline_correct().all()
    assert model.text.decode([example.target for example in evaluator.examples]) == expected
    assert model.text.decode([example.target for example in evaluator._own_answers[0]]) == expected


def test_several_sentinels_need_an_answer_that_names_them(model):
    with pytest.raises(UserError, match="several sentinels"):
        studies.answer(model, [("The <extra_id_0> of <extra_id_1> is Paris.", "capital")])


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([("法国的首都是哪里?", "Paris"), ("德国的首都是哪里?", "Berlin")], "cannot read 2 of the 2 questions"),
        ([("What is the capital of 法国?", "Paris"), ("What is the capital of 德国?", "Berlin")], "cannot read 2"),
        ([("What is the capital of France?", "巴黎")], "can never answer them correctly"),
    ],
)
def test_text_outside_the_vocabulary_is_rejected(model, rows, message):
    for study in (studies.answer, studies.importance, studies.prune, studies.noise, studies.gradients):
        with pytest.raises(UserError, match=message):
            study(model, rows)


def test_objects_with_identical_token_ids_are_rejected(model):
    relation = Relation("capital", ("The capital of [X] is [Y].",), (Fact("France", "巴黎"), Fact("Japan", "东京")))
    with pytest.raises(UserError, match="objects of the relation 'capital'"):
        studies.consistency(model, relation)


def test_report_counts_and_locates_excluded_questions(tmp_path, capsys):
    rows = [("Who?", "me"), ("Who is 李?", "you"), ("Where?", "東京"), ("What?", "one two three four"), ("Why?", "so~")]
    pd.DataFrame(rows, columns=["question", "answer"]).to_csv(tmp_path / "a.csv", index=False)
    macros = {"MODEL": MODEL, "TASK": tmp_path / "a.csv", "MAX_ANSWER_TOKENS": 3, "OUTPUT_DIR": tmp_path / "run"}
    assert run_command(answer, **macros) == 0
    table = pd.read_csv(tmp_path / "run/warnings.csv")
    lines = table["origin"].str.extract(r"line (\d+)")[0].astype(int)
    for problem, expected in [("unknown token", [3]), ("every answer has characters", [4]), ("over 3 tokens", [5])]:
        assert lines[table["warning"].str.contains(problem)].tolist() == expected
    page = (tmp_path / "run/report.html").read_text()
    assert "1 of 5 questions have unknown tokens; 1 have no answer that the vocabulary can write; 1 have none" in page
    capsys.readouterr()
    assert run_command(answer, **macros) == 0  # finished
    assert "Raise MAX_ANSWER_TOKENS" in capsys.readouterr().out


def test_truncated_answer_warns_in_python(model):
    question = "translate English to German: The house is very old and very large."
    with pytest.warns(t5peek.InputWarning, match="1 of 1 answers were cut off at 3 tokens.*max_answer_tokens"):
        model.answer([question], max_answer_tokens=3)
    with pytest.warns(t5peek.InputWarning, match="max_answer_tokens"):
        studies.answer(model, [question], max_answer_tokens=3)


@pytest.mark.parametrize("slot", ["[MASK]", "[mask]", "<mask>", "<extra_id_0>", "____"])
def test_other_object_slots_work_as_y(slot, tmp_path):
    for name, content in {"patterns": f"pattern\n{slot} is in [X].\n", "facts": "subject,object\nItaly,Rome\n"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "city.csv").write_text(content)
    assert t5peek.relations(tmp_path / "patterns", tmp_path / "facts")[0].patterns == ("[Y] is in [X].",)
    (tmp_path / "patterns/city.csv").write_text("pattern\n[OBJ] is in [X].\n")
    with pytest.raises(UserError, match=r"placeholder \[OBJ\]"):
        t5peek.relations(tmp_path / "patterns", tmp_path / "facts")


@pytest.mark.parametrize("case", ["option_a", "cloze"])
def test_reference_cases_are_graded_correctly(shared, case):
    expected = json.loads((shared / "cases" / case / "right.json").read_text())
    result = studies.answer(t5peek.load(expected["model"]), shared / "cases" / case / "questions.jsonl")
    assert result.metrics.set_index("metric")["value"]["exact_match"] == expected["exact_match"]


def test_reference_cases_with_unknown_tokens_are_rejected(shared, tmp_path):
    case, macros = shared / "cases/unknown_tokens", {"MODEL": MODEL, "OUTPUT_DIR": tmp_path / "run"}
    assert run_command(importance, **macros, TASK=case / "questions.csv") == 2
    assert run_command(consistency, **macros, PATTERNS=case / "patterns", FACTS=case / "facts") == 2
