"""The closed-book Tasks, over datasets that TFDS's own builders prepare from small files in the original layouts."""

import dataclasses
import json
from pathlib import Path

import gin
import pytest
import tensorflow_datasets as tfds
from tensorflow_datasets.core import constants
from tensorflow_datasets.core.utils import gcs_utils

from t5peek import studies
from t5peek.common.errors import UserError
from t5peek.data import Example, load_questions
from t5peek.data.seqio_tasks.reader import read_task_questions
from t5peek.evaluation.examples import tokenize_questions

ANSWERS = ("Spider-Man", "Peter Parker")


def write_natural_questions(directory):
    for split in ("train", "validation"):
        (directory / split).write_text(json.dumps({"question": f"Who is in {split}?", "answer": ANSWERS}) + "\n")
    return {split: directory / split for split in ("train", "validation")}


def write_web_questions(directory):
    target = '(list (description Spider-Man) (description "Peter Parker"))'
    splits = {"train": [f"Who is {index}?" for index in range(3420)], "test": ["Who is in test?"]}
    for split, texts in splits.items():
        (directory / split).write_text(json.dumps([{"url": "", "utterance": q, "targetValue": target} for q in texts]))
    return {split: directory / split for split in splits}


def write_trivia_qa(directory):
    answer = {"Aliases": ANSWERS, "NormalizedAliases": [], "NormalizedValue": "", "Type": "", "Value": ANSWERS[1]}
    (directory / "triviaqa-unfiltered").mkdir()
    for split, suffix in {"train": "train", "validation": "dev", "test": "test-without-answers"}.items():
        item = {"Answer": answer, "Question": f"Who is in {split}?", "QuestionId": "1", "QuestionSource": ""}
        path = directory / "triviaqa-unfiltered" / f"unfiltered-web-{suffix}.json"
        path.write_text(json.dumps({"Data": [item]}, indent=4))
    return {"unfiltered": str(directory)}


def raise_connection_error(*args, **kwargs):
    raise ConnectionError("no network")


@pytest.fixture(scope="module", autouse=True)
def prepared_datasets(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gcs_utils, "_is_gcs_disabled", True)
        patch.setattr(constants, "DATA_DIR", str(tmp_path_factory.mktemp("tfds")))
        for name, write in [
            ("natural_questions_open:1.0.0", write_natural_questions),
            ("web_questions:1.0.0", write_web_questions),
            ("trivia_qa/unfiltered.nocontext:1.1.0", write_trivia_qa),
        ]:
            paths = write(tmp_path_factory.mktemp("download"))
            for method in ("download", "download_and_extract"):
                patch.setattr(tfds.download.DownloadManager, method, lambda self, urls, paths=paths: paths)
            tfds.builder(name).download_and_prepare()
        for method in ("download", "download_and_extract"):
            patch.setattr(tfds.download.DownloadManager, method, raise_connection_error)
        yield


@pytest.mark.parametrize(
    ("preset", "prefix", "tfds_split", "target", "exact_match"),
    [
        ("nq", "nq question: ", "validation", "Spider-Man", 0),
        ("wq", "wq question: ", "test", "Spider-Man", 0),
        ("tqa", "trivia_qa question: ", "validation", "Peter Parker", 100),
    ],
)
def test_preset_reads_expected_examples(tokenizer, preset, prefix, tfds_split, target, exact_match):
    text = (Path(__file__).parents[3] / "gin" / "tasks" / f"{preset}.gin").read_text()
    statements = gin.config_parser.ConfigParser(text, gin.config.ParserDelegate())
    macros = {statement.selector: statement.value for statement in statements}
    assert set(macros) == {"TASK", "SPLIT", "TARGET"} and macros["TARGET"] == "first"

    questions = read_task_questions(macros["TASK"], split=macros["SPLIT"], tokenizer=tokenizer)
    question = f"Who is in {tfds_split}?"
    input_ids, target_ids = map(tuple, tokenizer.encode([prefix + question, target]))
    assert list(questions) == [Example(question, ANSWERS, target, None, input_ids, target_ids)]
    assert questions.compute_task_metrics(["spider man"], [0.0])["exact_match"] == exact_match
    assert (questions.normalize("Spider-Man") == "spider man") == bool(exact_match)
    assert list(load_questions(macros["TASK"])) == [Example(question, ANSWERS, target)]


def test_task_loaded_without_model_keeps_prefix_and_rejects_model_trained_on_it(tiny_model):
    questions = load_questions("web_questions_open")
    [tokens] = tokenize_questions(tiny_model, questions, needs_answers=False)
    assert [tokens.inputs] == tiny_model.text.encode(["wq question: Who is in test?"])

    trained = dataclasses.replace(tiny_model, trained_on=[("web_questions", "test")])
    with pytest.raises(UserError, match="The model was trained on"):
        studies.answer(trained, questions)
    assert tokenize_questions(trained, questions, needs_answers=True, is_evaluated=False)


def test_validation_is_the_held_out_end_of_train(tokenizer):
    held_out = read_task_questions(
        "web_questions_open", split="validation", tokenizer=tokenizer, trained_on=[("web_questions", "train[:3417]")]
    )
    reference = tfds.as_numpy(tfds.load("web_questions", split="train[-3:]"))
    assert [example.question for example in held_out] == [row["question"].decode() for row in reference]


@pytest.fixture
def empty_data_directory(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "DATA_DIR", str(tmp_path))


@pytest.mark.parametrize(
    ("task", "split", "trained_on"),
    [
        ("natural_questions_open", "validation", [("natural_questions_open", "train")]),
        ("web_questions_open", "train", [("web_questions", "train[:3417]")]),
        ("trivia_qa_open", None, [("trivia_qa", "train"), ("trivia_qa", "validation")]),
    ],
)
def test_training_split_is_rejected_before_download(empty_data_directory, tokenizer, task, split, trained_on):
    with pytest.raises(UserError, match="The model was trained on"):
        read_task_questions(task, split=split, tokenizer=tokenizer, trained_on=trained_on)


def test_failed_download_raises_user_error(empty_data_directory, tokenizer):
    with pytest.raises(UserError, match=r"no network.*TFDS_DATA_DIR"):
        read_task_questions("web_questions_open", tokenizer=tokenizer, trained_on=[("trivia_qa", "test")])
