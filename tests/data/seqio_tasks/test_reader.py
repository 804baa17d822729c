import numpy as np
import pytest

from t5peek import studies
from t5peek.common.errors import UserError
from t5peek.data import DEMO_TASK, Example, load_questions
from t5peek.data.seqio_tasks.closed_book import _build_qa_task
from t5peek.data.seqio_tasks.quiet_import import seqio, tf
from t5peek.data.seqio_tasks.reader import read_task_questions
from t5peek.data.seqio_tasks.vocabulary import to_seqio_vocabulary
from t5peek.data.sources import attach_answer_metrics

ROWS = {
    "inputs": ["ask: Who?", "ask: " + "Where and " * 100, "ask: Who?"],
    "targets": ["Paris", "Rome", "Paris"],
    "weight": [1.0, 2.0, 4.0],
}


def attach_weight(text, example, is_target):
    return (text.upper(), example["weight"]) if is_target else text.upper()


def compute_weighted_accuracy(targets, predictions):
    correct_weights = [
        weight for (target, weight), prediction in zip(targets, predictions, strict=True) if target == prediction
    ]
    return {"weighted": sum(correct_weights), "note": seqio.metrics.Text("not a number")}


def compute_best_score(targets, scores):
    return {"best": seqio.metrics.Scalar(scores.max())}


@pytest.fixture
def register_task(tokenizer, monkeypatch):
    """Registers a user's Task, in registries that last for one test."""
    monkeypatch.setattr(seqio.TaskRegistry, "_REGISTRY", {})
    monkeypatch.setattr(seqio.MixtureRegistry, "_REGISTRY", {})

    def register_task(rows=ROWS, splits=("train", "test"), vocabulary=to_seqio_vocabulary(tokenizer), **changes):  # noqa: B008
        settings = {
            "source": seqio.FunctionDataSource(
                lambda split, shuffle_files: tf.data.Dataset.from_tensor_slices(rows), splits
            ),
            "output_features": {"inputs": seqio.Feature(vocabulary), "targets": seqio.Feature(vocabulary)},
            "preprocessors": [seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim],
            "postprocess_fn": attach_weight,
            "metric_fns": [compute_weighted_accuracy, compute_best_score],
        }
        return seqio.TaskRegistry.add("mine", **settings | changes)

    return register_task


def run_seqio_evaluator(name, tokenizer, predictions, scores):
    ids = [np.pad(row, (0, 64 - len(row))) for row in tokenizer.encode(predictions)]
    evaluator = seqio.Evaluator(name, seqio.EncDecFeatureConverter(pack=False), eval_split="test", seed=None)
    future, _ = evaluator.evaluate(
        compute_metrics=True, predict_fn=lambda _: list(enumerate(ids)), score_fn=lambda _: list(enumerate(scores))
    )
    return future.result()[name]


def test_registered_task_gives_untruncated_token_ids(register_task, tokenizer):
    register_task()
    questions = read_task_questions("mine", tokenizer=tokenizer)
    assert [(example.question, example.answers, example.target) for example in questions] == [
        (question, (target,), target) for question, target in zip(ROWS["inputs"], ROWS["targets"], strict=True)
    ]
    assert [list(example.input_ids) for example in questions] == tokenizer.encode(ROWS["inputs"])
    assert [list(example.target_ids) for example in questions] == tokenizer.encode(ROWS["targets"])
    assert load_questions("mine", limit=2) == questions[:2]


def test_task_metrics_match_seqio_evaluator(register_task, tokenizer):
    register_task()
    predictions, scores = ["paris", "Oslo", "Paris"], [-3.0, -1.0, -2.0]
    reference = run_seqio_evaluator("mine", tokenizer, predictions, scores)
    questions = read_task_questions("mine", tokenizer=tokenizer)
    assert questions.compute_task_metrics(predictions, scores) == {"weighted": 5, "best": -1}
    assert (reference["weighted"], reference["best"].value) == (5, -1)
    # The first and last examples are equal but for a feature that only the metric sees.
    assert questions[1:][1:].compute_task_metrics(["Paris"], [-2.0]) == {"weighted": 4, "best": -2}
    assert questions.select([2, 0]).compute_task_metrics(["Oslo", "Paris"], [-2.0, -3.0]) == {"weighted": 1, "best": -2}


def test_answers_come_from_the_postprocessor_or_the_answers_feature(register_task):
    register_task(ROWS | {"answers": [["a", "b"]] * 3}, postprocess_fn=None)
    assert load_questions("mine")[0].answers == ("a", "b")
    seqio.TaskRegistry.remove("mine")
    register_task(postprocess_fn=lambda text, example, is_target: [text, "c"] if is_target else text)
    assert load_questions("mine")[0].answers == ("Paris", "c")


def test_random_preprocessor_is_deterministic(register_task):
    @seqio.map_over_dataset(num_seeds=1)
    def draw_target(row, seed):
        return row | {"targets": tf.as_string(tf.random.stateless_uniform([], seed))}

    register_task(preprocessors=[draw_target, seqio.preprocessors.tokenize], splits=["only"])
    assert load_questions("mine").digest == load_questions("mine").digest


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"task_name": "mien"}, "no Task 'mien'.*t5peek_demo, natural_questions_open.*mine"),
        ({}, {"task_name": "blend"}, "Mixture. Name one of its Tasks: mine"),
        ({}, {"split": "dev"}, "no split 'dev'.*train, test"),
        ({"splits": ["train", "dev"]}, {}, "no split 'test'.*train, dev"),
        ({"vocabulary": seqio.ByteVocabulary()}, {}, "is not the model's"),
        ({"rows": ROWS | {"inputs": ["a", "a " * 5000, "a"]}}, {}, "example 2: .* 4,095 tokens"),
        ({"rows": {"text": ["a"]}}, {}, "Cannot read Task 'mine'.*missing expected output feature"),
        ({"metric_fns": [lambda targets, predictions, aux_values: {}]}, {}, "aux_values"),
    ],
)
def test_invalid_input_raises_user_error(register_task, tokenizer, changes, options, message):
    register_task(**changes)
    seqio.MixtureRegistry.add("blend", ["mine"], default_rate=1)
    with pytest.raises(UserError, match=message):
        read_task_questions(**{"task_name": "mine", "tokenizer": tokenizer} | options)


def test_study_checks_vocabulary_of_task_loaded_without_model(register_task, tiny_model):
    register_task()
    with pytest.raises(UserError, match="is not the model's"):
        studies.importance(tiny_model, "mine")


def test_vocabularies_must_match_except_for_sentinels(register_task, tokenizer, other_tokenizer, tmp_path):
    (tmp_path / "spiece.model").write_bytes(tokenizer.files["spiece.model"])
    register_task(vocabulary=seqio.SentencePieceVocabulary(str(tmp_path / "spiece.model")))
    assert len(read_task_questions("mine", tokenizer=tokenizer)) == 3
    with pytest.raises(UserError, match="is not the model's"):
        read_task_questions("mine", tokenizer=other_tokenizer)


def build_list_task(examples, vocabulary, prompt):
    """The closed-book Tasks' pipeline over a list, as the reference for what files get without seqio."""

    def create_dataset(split, shuffle_files):
        columns = {
            "inputs": [prompt.replace("{question}", example.question) for example in examples],
            "targets": [example.target for example in examples],
            "answers": tf.ragged.constant([example.answers for example in examples], tf.string),
        }
        return tf.data.Dataset.from_tensor_slices(columns)

    return _build_qa_task(
        DEMO_TASK, seqio.FunctionDataSource(create_dataset, ["test"]), [], vocabulary, examples.normalize
    )


def test_seqio_and_tokenizer_give_same_ids(tokenizer):
    examples = load_questions(
        [*load_questions(), Example("{x} <extra_id_0>. 東京\tﬁ?", ("<extra_id_1>é",), "<extra_id_1>é")]
    )
    task = build_list_task(examples, to_seqio_vocabulary(tokenizer), "{Q}: {question} A:")
    rows = list(task.get_dataset(None, "test", shuffle=False).as_numpy_iterator())
    assert [row["inputs"].tolist() for row in rows] == tokenizer.encode(
        [f"{{Q}}: {example.question} A:" for example in examples]
    )
    assert [row["targets"].tolist() for row in rows] == tokenizer.encode([example.target for example in examples])


def test_file_metrics_match_seqio_evaluator(register_task, tokenizer):
    questions = attach_answer_metrics(load_questions(limit=30))
    assert list(questions) == list(load_questions(limit=30))
    predictions = [[example.answers[-1], "no " + example.target, ""][row % 3] for row, example in enumerate(questions)]
    seqio.TaskRegistry.add_provider(
        DEMO_TASK, build_list_task(questions, to_seqio_vocabulary(tokenizer), "Q: {question}")
    )
    metrics = questions.compute_task_metrics(predictions, [0.0] * 30)
    assert metrics == pytest.approx(run_seqio_evaluator(DEMO_TASK, tokenizer, predictions, [0.0] * 30))
    assert metrics["f1"] > metrics["exact_match"] == pytest.approx(100 / 3)
    assert questions[::3].compute_task_metrics(predictions[::3], [0.0] * 10) == {"exact_match": 100, "f1": 100}


def test_a_file_without_answers_has_no_metrics(tmp_path):
    (tmp_path / "my questions.csv").write_text("question\nWho?\n")
    assert attach_answer_metrics(load_questions(tmp_path / "my questions.csv")).compute_task_metrics(["x"], [0.0]) == {}
