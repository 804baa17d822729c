"""Loads labelled sentences from files or from Python, and groups them into treebanks by their properties."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from etils import epath

from t5peek.common.arguments import check_limit, list_names, spell_setting
from t5peek.common.errors import UserError
from t5peek.data.corpus.reader import list_corpus_files
from t5peek.data.formats.text_files import MAX_LINES, get_extension, read_text
from t5peek.data.treebanks.bracketed_trees import read_trees
from t5peek.data.treebanks.conllu_files import read_conllu
from t5peek.data.treebanks.demo_sentences import generate_demo_sentences
from t5peek.data.treebanks.sentences import Sentence, Treebank
from t5peek.data.treebanks.word_columns import TABLE_FORMATS, read_word_columns, read_word_table

SentenceSource = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Sequence[Sentence] | None

MAX_LABELS = 500  # distinct labels of one property
_TREE_EXTENSIONS = (".ptb", ".mrg", ".tree", ".trees")
_IGNORED_FILE_PREFIXES = ("license", "licence", "readme")


def load_treebanks(
    source: SentenceSource = None,
    *,
    properties: Sequence[str] | None = None,
    limit: int | None = None,
    grammar: str = "topical",
) -> list[Treebank]:
    """Loads sentences with labelled words.

    Args:
        source: Files, directories or globs of CoNLL-U, word columns or bracketed trees, or a list of `Sentence`s.
            The default is the built-in sentences.
        properties: The properties to select. The default is all that have labels.
        limit: Keeps only this many sentences of each treebank.
        grammar: "topical" or "independent". Selects the built-in sentences.

    Returns:
        One treebank for each set of properties that the sentences have.

    Raises:
        UserError: A file is missing or invalid, or no sentence has a requested property.
    """
    check_limit(limit)
    requested_properties = [name.lower() for name in list_names(properties)]
    sentences = generate_demo_sentences(grammar) if source is None else _read_source(source, requested_properties)

    treebanks = []
    available_properties: list[str] = []
    for names, group in _group_by_properties(sentences).items():
        group = group[:limit]
        label_counts = {name: _count_distinct_labels(group, name) for name in names}
        labelled = [name for name in names if label_counts[name]]
        selected = tuple(name for name in labelled if not requested_properties or name.lower() in requested_properties)
        for name in selected:
            if name in available_properties:
                raise UserError(f"Files of two layouts both have the property {name!r}. Give them in separate runs.")
            if label_counts[name] > MAX_LABELS:
                raise UserError(
                    f"{name!r} has more than {MAX_LABELS} different labels."
                    f" Check the columns, or set {spell_setting('properties')}."
                )
        available_properties += labelled
        if selected:
            treebanks.append(Treebank(selected, group))
    if missing := [name for name in requested_properties if name not in map(str.lower, available_properties)]:
        raise UserError(f"No sentence has the property {missing[0]!r}. They have: {', '.join(available_properties)}.")
    if not treebanks:
        raise UserError("There are no labelled words. Give CoNLL-U, columns of words and labels, or bracketed trees.")
    return treebanks


def _group_by_properties(sentences: Iterable[Sentence]) -> dict[tuple[str, ...], list[Sentence]]:
    groups: dict[tuple[str, ...], list[Sentence]] = {}
    for sentence in sentences:
        if not sentence.words or any(len(labels) != len(sentence.words) for labels in sentence.labels.values()):
            raise UserError(f"{sentence.origin or sentence.words}: give words, and as many labels of each property.")
        groups.setdefault(tuple(sentence.labels), []).append(sentence)
    return groups


def _count_distinct_labels(sentences: Sequence[Sentence], name: str) -> int:
    return len({label for sentence in sentences for label in sentence.labels[name]} - {None})


def _read_source(source: Any, requested_properties: Sequence[str]) -> Iterator[Sentence]:
    entity_types_by_file: dict[epath.Path, set[str | None]] = {}
    for item in source if isinstance(source, Iterable) and not isinstance(source, str) else [source]:
        if isinstance(item, Sentence):
            yield item
            continue
        for path in list_corpus_files([item]):
            if path.name.lower().startswith(_IGNORED_FILE_PREFIXES):
                continue
            sentences = list(_read_file(path, requested_properties))
            types = {label for sentence in sentences for label in sentence.labels.get("entity", ())} - {"O", None}
            if len(types) > 2:  # smaller sets may be disjoint by chance
                for other_path, other_types in entity_types_by_file.items():
                    if types.isdisjoint(other_types):
                        raise UserError(f"{other_path} and {path} name their entity types differently. Give only one.")
                entity_types_by_file[path] = types
            yield from sentences


def _read_file(path: epath.Path, requested_properties: Sequence[str]) -> Iterator[Sentence]:
    extension = get_extension(path)
    if extension in TABLE_FORMATS:
        return read_word_table(path)
    text = read_text(path)
    if text.count("\n") > MAX_LINES:
        raise UserError(f"{path} has more than {MAX_LINES:,} lines. Give a part of it.")
    if extension == ".conllu":
        return read_conllu(text, path, requested_properties)
    if extension in _TREE_EXTENSIONS:
        return read_trees(text, path)
    return read_word_columns(text, path, requested_properties)
