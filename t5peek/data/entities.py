"""Named entities, from spaCy: the types of answers, the subjects of questions and the salient spans of a corpus."""

import dataclasses
import functools
import importlib.util
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath

from t5peek.checkpoints.files import compute_fingerprint
from t5peek.common.arguments import spell_setting
from t5peek.common.errors import UserError
from t5peek.common.input_warnings import warn_about_input
from t5peek.data.questions.examples import Questions

DEFAULT_PIPELINE = "en_core_web_sm"
Pipeline = str | os.PathLike[str] | None  # a spaCy package or directory; None is DEFAULT_PIPELINE
Span = tuple[int, int]  # start and end, in characters

_NUMERIC_TYPES = {"CARDINAL", "ORDINAL", "QUANTITY", "PERCENT", "MONEY"}
_UNNAMED_TYPES = _NUMERIC_TYPES | {"DATE", "TIME"}


def is_pipeline_available(pipeline: Pipeline) -> bool:
    """Returns whether the default is installed, or True for a named `pipeline`, whose failure to load is an error."""
    return pipeline is not None or importlib.util.find_spec(DEFAULT_PIPELINE) is not None


def digest_pipeline(pipeline: Pipeline) -> str:
    """Returns a fingerprint of the files of `pipeline`. Retraining need not change its name or version."""
    paths = sorted(_load_pipeline(pipeline).path.rglob("*"))
    return compute_fingerprint([epath.Path(path) for path in paths if path.is_file()])


def find_entity_types(texts: Sequence[str], pipeline: Pipeline = None) -> list[str | None]:
    """Returns the type of the longest entity that `pipeline` finds in each of `texts`, or None if it finds none."""
    unique_texts = sorted(set(texts))
    # spaCy relies on capital letters.
    documents = _load_pipeline(pipeline).pipe(text.title() if text.islower() else text for text in unique_texts)
    types = {
        text: max(document.ents, key=len).label_ if document.ents else None
        for text, document in zip(unique_texts, documents, strict=True)
    }
    return [types[text] for text in texts]


def has_types(questions: Questions) -> bool:
    """Returns whether any of `questions` has a `type`."""
    return any(example.type for example in questions)


def can_assign_types(questions: Questions, pipeline: Pipeline) -> bool:
    """Returns whether `questions` have types, or `pipeline` is available to find them."""
    return has_types(questions) or is_pipeline_available(pipeline)


def warn_about_missing_types(skipped_work: str) -> None:
    """Warns that work is skipped for lack of types. `skipped_work` starts the message: "The maps were"."""
    warn_about_input(
        f"{skipped_work} skipped: the questions have no type field, and no spaCy pipeline is installed. To include "
        f"them, run `python -m spacy download {DEFAULT_PIPELINE}` and start again."
    )


def assign_types(questions: Questions, pipeline: Pipeline = None) -> Questions:
    """Returns `questions` with each target's entity type from `pipeline`, or unchanged if they already have types."""
    if has_types(questions):
        return questions
    types = find_entity_types([example.target for example in questions], pipeline)
    examples = (dataclasses.replace(example, type=label) for example, label in zip(questions, types, strict=True))
    return dataclasses.replace(questions, examples=tuple(examples))


def find_subjects(questions: Sequence[str], pipeline: Pipeline = None) -> list[str | None]:
    """Finds the subject of each question.

    Args:
        questions: The questions' texts.
        pipeline: Finds names: entities other than numbers and dates, and runs of proper nouns. If none is available,
            a name is a run of capitalized words after the first word.

    Returns:
        Each question's longest name, or None if it has none.
    """
    if not is_pipeline_available(pipeline):
        return [max(_list_capitalized_runs(question), key=len, default=None) for question in questions]
    documents = _load_pipeline(pipeline).pipe(questions)
    return [max(_iterate_names(document), key=len, default=None) for document in documents]


def find_salient_sentences(passages: Sequence[str], pipeline: Pipeline = None) -> list[tuple[str, list[Span]]]:
    """Returns each sentence of `passages` in which `pipeline` finds named entities or dates, with their spans in it."""
    salient_sentences = []
    for document in _load_pipeline(pipeline).pipe(passages):
        for sentence in document.sents if document.has_annotation("SENT_START") else [document[:]]:
            offset = sentence.start_char
            entities = [entity for entity in sentence.ents if entity.label_ not in _NUMERIC_TYPES]
            if entities:
                spans = [(entity.start_char - offset, entity.end_char - offset) for entity in entities]
                salient_sentences.append((sentence.text, spans))
    return salient_sentences


def _load_pipeline(pipeline: Pipeline) -> Any:
    return _load_named_pipeline(os.fspath(pipeline or DEFAULT_PIPELINE))


@functools.cache
def _load_named_pipeline(name: str) -> Any:
    import spacy  # takes seconds

    setting = spell_setting("spacy")
    try:
        language = spacy.load(os.path.expanduser(name))  # noqa: PTH111
    except Exception as error:  # a directory or package that is not a pipeline raises many exception types
        package = name if name.isidentifier() else DEFAULT_PIPELINE
        raise UserError(
            f"Cannot load the spaCy pipeline {name!r} ({type(error).__name__}). Install one with "
            f"`python -m spacy download {package}`, or set {setting} to a pipeline's name or directory."
        ) from error
    if not any("doc.ents" in language.get_pipe_meta(component).assigns for component in language.pipe_names):
        raise UserError(f"The spaCy pipeline {name!r} finds no named entities. Set {setting} to one that does.")
    return language


def _list_capitalized_runs(question: str) -> list[str]:
    words = list(re.finditer(r"\w+(?:[-.]\w+)*", question))[1:]
    runs = [list(run) for is_name, run in itertools.groupby(words, lambda word: word[0][0].isupper()) if is_name]
    return [question[run[0].start() : run[-1].end()] for run in runs]


def _iterate_names(document: Any) -> Iterator[str]:
    for entity in document.ents:
        if entity.label_ not in _UNNAMED_TYPES:
            yield entity.text
    start = 0
    for token in document:
        if token.pos_ != "PROPN":
            start = token.i + 1
        else:
            yield document[start : token.i + 1].text
