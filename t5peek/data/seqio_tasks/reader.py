"""Reads questions from a named seqio Task, with the Task's own preprocessing and metrics."""

import dataclasses
import difflib
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

import numpy as np

from t5peek.common.arguments import check_limit, spell_setting
from t5peek.common.constants import DEMO_TASK
from t5peek.common.errors import UserError
from t5peek.data.questions.examples import MAX_QUESTIONS, TEST_SPLIT, Example, Questions, TrainedSplits
from t5peek.data.questions.metrics import get_normalizer, normalize_squad
from t5peek.data.seqio_tasks.closed_book import CLOSED_BOOK_DATASETS, Features, build_closed_book_task
from t5peek.data.seqio_tasks.quiet_import import seqio, tf
from t5peek.data.seqio_tasks.split_overlap import do_splits_overlap
from t5peek.data.seqio_tasks.task_metrics import TaskMetrics, check_metrics_supported
from t5peek.data.seqio_tasks.vocabulary import is_compatible_vocabulary, to_seqio_vocabulary
from t5peek.tokenization.prompts import PLACEHOLDER
from t5peek.tokenization.sentencepiece_tokenizer import SentencePieceTokenizer
from t5peek.tokenization.tokenizer import Tokenizer

# Preprocessors may truncate to the requested length, so a sequence that reaches it is rejected.
_SEQUENCE_LENGTH = 4096


def read_task_questions(
    task_name: str,
    *,
    split: str | None = None,
    limit: int | None = None,
    normalization: str | None = None,
    tokenizer: Tokenizer | None = None,
    trained_on: TrainedSplits = (),
) -> Questions:
    """Reads one split of a Task.

    Args:
        task_name: A registered Task, or else a built-in closed-book Task.
        split: The default is "test", or the Task's only split.
        limit: Keeps only this many examples from the start.
        normalization: "squad" or "triviaqa". Overrides how the Task compares answers.
        tokenizer: The model's. Unless it gives seqio's ids, a built-in Task gives text and no token ids.
        trained_on: The (TFDS dataset, split expression) pairs that the model was trained on.

    Returns:
        The examples, with the Task's metrics.

    Raises:
        UserError: The Task is unknown or unreadable, has another vocabulary, or overlaps `trained_on`.
    """
    check_limit(limit)
    builtin = None if task_name in seqio.TaskRegistry.names() else CLOSED_BOOK_DATASETS.get(task_name)
    normalize = get_normalizer(normalization, builtin.normalize if builtin else normalize_squad)
    if builtin:
        # A Task requires a vocabulary even if only its text is used.
        tokenizer = tokenizer if isinstance(tokenizer, SentencePieceTokenizer) else None
        vocabulary = seqio.ByteVocabulary() if tokenizer is None else to_seqio_vocabulary(tokenizer)
        task = build_closed_book_task(task_name, vocabulary, normalize)
    else:
        task = _get_registered_task(task_name)

    with _wrap_task_errors(task), redirect_stdout(sys.stderr):  # TFDS prints its progress
        split = _resolve_split(task, split)
        _check_not_trained_on(task, split, trained_on)
        _check_features(task, tokenizer)
        check_metrics_supported(task)
        rows = _read_rows(task, split, limit)
        metrics = TaskMetrics(task, rows, [_get_text(task, row, "targets") for row in rows])
        examples = [
            _build_example(task, row, target, f"Task {task_name!r}, split {split!r}, example {index + 1}")
            for index, (row, target) in enumerate(zip(rows, metrics.targets, strict=True))
        ]
    if builtin:
        examples = [
            dataclasses.replace(example, question=example.question.removeprefix(builtin.prefix), is_target_fixed=False)
            for example in examples
        ]
        if tokenizer is None:
            examples = [dataclasses.replace(example, input_ids=None, target_ids=None) for example in examples]

    def check_model(model_tokenizer: Tokenizer | None, model_trained_on: TrainedSplits) -> None:
        """Repeats the checks for a model that is loaded after the questions."""
        _check_not_trained_on(task, split, model_trained_on)
        if examples[0].input_ids and model_tokenizer is not tokenizer:
            _check_features(task, model_tokenizer)

    return Questions(
        tuple(examples),
        task_name,
        normalize,
        scorer=metrics,
        needs_log_probs=bool(task.score_metric_fns),
        prompt=builtin.prefix + PLACEHOLDER if builtin else None,
        check_model=check_model,
    )


def _get_registered_task(name: str) -> seqio.Task:
    if name in seqio.TaskRegistry.names():
        return seqio.TaskRegistry.get(name)
    if name in seqio.MixtureRegistry.names():
        task_names = ", ".join(sorted(task.name for task in seqio.MixtureRegistry.get(name).tasks))
        raise UserError(f"{name!r} is a Mixture. Name one of its Tasks: {task_names}.")
    similar_names = difflib.get_close_matches(name, seqio.TaskRegistry.names(), n=20, cutoff=0)
    raise UserError(
        f"There is no Task {name!r}. Name one of {', '.join([DEMO_TASK, *CLOSED_BOOK_DATASETS, *similar_names])};"
        " import the module that registers your own; or give a .jsonl, .json, .csv or .tsv file."
    )


@contextmanager
def _wrap_task_errors(task: seqio.Task) -> Iterator[None]:
    """A Task runs its author's code and may download data, so it can raise any exception."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise UserError(
            f"Cannot read Task {task.name!r} ({cause:.600}). Check its definition and its data:"
            " a TFDS dataset must be prepared under TFDS_DATA_DIR, or be downloadable."
        ) from error


def _resolve_split(task: seqio.Task, split: str | None) -> str:
    splits = list(task.splits)
    if split is None:
        split = splits[0] if len(splits) == 1 else TEST_SPLIT
    if split not in splits:
        raise UserError(
            f"Task {task.name!r} has no split {split!r}. Set {spell_setting('split')} to one of: {', '.join(splits)}."
        )
    return split


def _check_not_trained_on(task: seqio.Task, split: str, trained_on: TrainedSplits) -> None:
    if not isinstance(task.source, seqio.TfdsDataSource):
        return
    loader = task.source.tfds_dataset
    dataset = re.split("[/:]", loader.get_split_params(split)[0] or "")[0]
    expression = loader._map_split(split)  # seqio has no public accessor
    for trained_dataset, trained_split in trained_on:
        if trained_dataset == dataset and do_splits_overlap(expression, trained_split):
            raise UserError(
                f"The model was trained on {trained_split} of {dataset}, which overlaps split {split!r} of Task"
                f" {task.name!r} ({expression}). Choose another {spell_setting('split')}, or a model that has not seen"
                " these questions."
            )


def _check_features(task: seqio.Task, tokenizer: Tokenizer | None) -> None:
    for name in ("inputs", "targets"):
        if name not in task.output_features:
            raise UserError(f"Task {task.name!r} has no {name!r} among its output_features. Give a text-to-text Task.")
        if tokenizer is not None and not is_compatible_vocabulary(task.output_features[name].vocabulary, tokenizer):
            raise UserError(
                f"The vocabulary of {name!r} in Task {task.name!r} is not the model's ({tokenizer.source})."
                " Give the Task a seqio.SentencePieceVocabulary of the model's file."
            )


def _read_rows(task: seqio.Task, split: str, limit: int | None) -> list[Features]:
    # Seeds random preprocessors. `get_dataset(seed=...)` would fail for a source whose function takes no seed.
    tf.random.set_seed(0)
    dataset = task.get_dataset(
        dict.fromkeys(task.output_features, _SEQUENCE_LENGTH),
        split,
        use_cached=task.requires_caching,
        shuffle=False,
        try_in_mem_cache=False,
    )
    rows = list(dataset.take(min(limit or MAX_QUESTIONS + 1, MAX_QUESTIONS + 1)).as_numpy_iterator())
    source = f"Split {split!r} of Task {task.name!r}"
    if not rows:
        raise UserError(f"{source} has no examples. Choose another {spell_setting('split')}.")
    if len(rows) > MAX_QUESTIONS:
        raise UserError(f"{source} has more than {MAX_QUESTIONS:,} examples. Set {spell_setting('limit')}.")
    return rows


def _get_text(task: seqio.Task, row: Features, feature: str) -> str:
    if f"{feature}_pretokenized" in row:
        return tf.compat.as_text(row[f"{feature}_pretokenized"])
    return task.output_features[feature].vocabulary.decode(row[feature].tolist())


def _build_example(task: seqio.Task, row: Features, postprocessed_target: object, origin: str) -> Example:
    """In a question answering Task, `postprocessed_target` lists the accepted answers."""
    input_ids = tuple(np.trim_zeros(row["inputs"], "b").tolist())
    target_ids = tuple(np.trim_zeros(row["targets"], "b").tolist())
    if not all(0 < len(ids) < _SEQUENCE_LENGTH for ids in (input_ids, target_ids)):
        raise UserError(f"{origin}: inputs and targets must have 1 to {_SEQUENCE_LENGTH - 1:,} tokens. Filter it out.")
    question = _get_text(task, row, "inputs")
    target = _get_text(task, row, "targets")
    answers = _decode_strings(postprocessed_target) or _decode_strings(row.get("answers")) or (target,)
    return Example(question, answers, target, input_ids=input_ids, target_ids=target_ids, origin=origin)


def _decode_strings(value: object) -> tuple[str, ...]:
    """Returns an empty tuple unless `value` is a sequence of strings or bytes."""
    items = value.tolist() if isinstance(value, np.ndarray) else value
    if isinstance(items, list | tuple) and all(isinstance(item, str | bytes) for item in items):
        return tuple(map(tf.compat.as_text, items))
    return ()
