"""The built-in seqio Tasks: the three closed-book question answering datasets."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from t5peek.data.questions.metrics import Normalizer, compute_answer_metrics, normalize_squad, normalize_triviaqa
from t5peek.data.seqio_tasks.quiet_import import seqio, tf

Features = dict[str, Any]  # one example of a dataset


@dataclasses.dataclass(frozen=True)
class ClosedBookDataset:
    """A TFDS dataset as Roberts, Raffel and Shazeer (2020) trained on it.

    Attributes:
        tfds_name: The dataset and its version.
        prefix: The text before each question.
        splits: The TFDS split expression of each of the Task's splits.
        get_target_and_answers: Returns an example's target and all its accepted answers.
        normalize: The dataset's official answer normalization.
    """

    tfds_name: str
    prefix: str
    splits: dict[str, str]
    get_target_and_answers: Callable[[Features], tuple[tf.Tensor, tf.Tensor]]
    normalize: Normalizer = normalize_squad


CLOSED_BOOK_DATASETS = {
    "natural_questions_open": ClosedBookDataset(
        "natural_questions_open:1.0.0",
        "nq question: ",
        {"train": "train[:79168]", "validation": "train[79168:]", "test": "validation"},
        lambda row: (row["answer"][0], row["answer"]),
    ),
    "web_questions_open": ClosedBookDataset(
        "web_questions:1.0.0",
        "wq question: ",
        {"train": "train[:3417]", "validation": "train[3417:]", "test": "test"},
        lambda row: (row["answers"][0], row["answers"]),
    ),
    "trivia_qa_open": ClosedBookDataset(
        "trivia_qa/unfiltered.nocontext:1.1.0",
        "trivia_qa question: ",
        {"train": "train[:78785]", "validation": "train[78785:]", "test": "validation"},
        lambda row: (row["answer"]["value"], row["answer"]["aliases"]),
        normalize_triviaqa,
    ),
}


def build_closed_book_task(name: str, vocabulary: seqio.Vocabulary, normalize: Normalizer) -> seqio.Task:
    """Returns an unregistered Task for `CLOSED_BOOK_DATASETS[name]` that uses `vocabulary` and `normalize`."""
    dataset = CLOSED_BOOK_DATASETS[name]

    @seqio.map_over_dataset
    def convert_to_text(row: Features) -> Features:
        target, answers = dataset.get_target_and_answers(row)
        return {"inputs": dataset.prefix + row["question"], "targets": target, "answers": answers}

    source = seqio.TfdsDataSource(dataset.tfds_name, splits=dataset.splits)
    return _build_qa_task(name, source, [convert_to_text], vocabulary, normalize)


def _build_qa_task(
    name: str,
    source: seqio.DataSource,
    text_preprocessors: Sequence[Callable],
    vocabulary: seqio.Vocabulary,
    normalize: Normalizer,
) -> seqio.Task:
    return seqio.Task(
        name,
        source,
        output_features={"inputs": seqio.Feature(vocabulary), "targets": seqio.Feature(vocabulary)},
        preprocessors=[*text_preprocessors, seqio.preprocessors.tokenize, seqio.preprocessors.append_eos],
        postprocess_fn=_replace_target_with_answers,
        metric_fns=[partial(compute_answer_metrics, normalize=normalize)],
    )


def _replace_target_with_answers(text: str, *, example: Features, is_target: bool) -> str | list[str]:
    return [tf.compat.as_text(answer) for answer in example["answers"]] if is_target else text
