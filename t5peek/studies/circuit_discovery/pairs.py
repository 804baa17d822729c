"""Reads pairs of questions, or builds them from relations, and divides them into scoring and held-out pairs."""

import collections
import dataclasses
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from t5peek.common.arguments import spell_setting
from t5peek.common.errors import UserError
from t5peek.common.hashing import digest_json
from t5peek.common.input_warnings import warn_about_input
from t5peek.common.storage import make_path
from t5peek.data import Example, Fact, Questions, Relation, load_questions, load_relations
from t5peek.data.formats.tables import describe_columns
from t5peek.data.formats.text_files import DEMO_DIRECTORY
from t5peek.data.formats.values import list_texts, parse_text_list
from t5peek.data.relations import OBJECT_PLACEHOLDER, fill_pattern, list_relations
from t5peek.engine.model_spec import ModelSpec
from t5peek.evaluation.cloze import check_relations, encode_objects, encode_queries
from t5peek.evaluation.coverage import check_texts
from t5peek.evaluation.examples import tokenize_questions
from t5peek.methods.contrast_pairs import ContrastPair
from t5peek.studies.circuit_discovery.config import CircuitSettings
from t5peek.tokenization.prompts import TextCodec
from t5peek.tokenization.sentinels import find_cloze_sentinel, list_stop_ids

type PairSource = str | os.PathLike[str] | pd.DataFrame | Relation | Iterable[Any] | None

PAIR_COLUMNS = ["question", "answer", "corrupted_question", "corrupted_answer"]
_CORRUPTED_COLUMN = re.compile(r"corrupted[ _-]?(.+)")
_REQUIREMENT = f"Each pair needs {', '.join(PAIR_COLUMNS)}."


class Pair(NamedTuple):
    """One pair of questions.

    Attributes:
        texts: Its values of `PAIR_COLUMNS`.
        tokens: Its token ids.
        origin: Locates it in messages.
        group: Pairs that share a fact or a question have the same value, and are never split or resampled apart.
        is_held_out: Whether it measures faithfulness, rather than scoring edges.
    """

    texts: tuple[str, str, str, str]
    tokens: ContrastPair
    origin: str
    group: int = 0
    is_held_out: bool = False


def load_capitals(limit: int | None = None) -> list[Relation]:
    """Returns the built-in relation, with at most `limit` facts."""
    return load_relations(DEMO_DIRECTORY / "circuit/patterns", DEMO_DIRECTORY / "circuit/facts", limit=limit)


def load_pair_source(source: PairSource, limit: int | None = None) -> Questions | list[Relation]:
    """Returns the relations in `source`, or its first `limit` rows, with the corrupted texts in their `columns`."""
    if source is None:
        return load_capitals(limit)
    if isinstance(source, Relation):
        return [source]
    rows: Any = source
    if isinstance(source, str | os.PathLike):
        rows = make_path(source)  # never the name of a Task
    elif isinstance(rows, Iterable) and not isinstance(rows, pd.DataFrame | Questions | dict):
        items = list(rows)
        if any(isinstance(item, Relation) for item in items):
            return list_relations(items)
        rows = [dict(zip(PAIR_COLUMNS, item, strict=True)) if _is_pair_row(item) else item for item in items]
    questions = load_questions(rows, limit=limit)
    _corrupt_questions(questions)  # checks the columns before a model is needed
    return questions


def prepare_pairs(model: ModelSpec, source: Questions | list[Relation], settings: CircuitSettings) -> list[Pair]:
    """Tokenises, checks, groups and splits pairs.

    Args:
        model: A model or its plan.
        source: From `load_pair_source`.
        settings: The number of pairs to build from relations, the held-out fraction and the seed.

    Raises:
        UserError: A pair has no contrast for this model, or there are too few pairs to hold any out.
    """
    if isinstance(source, Questions):
        pairs = _group_by_question(_tokenize_rows(model, source))
    else:
        pairs = _build_relation_pairs(model.text, source, settings)
    unequal = [pair.origin for pair in pairs if len(pair.tokens.clean) != len(pair.tokens.corrupted)]
    if unequal:
        warn_about_input(
            f"{len(unequal):,} of {len(pairs):,} pairs have questions of different token counts, so corrupted "
            "activations are repeated or left out to align them. Equal counts give exact counterparts.",
            unequal,
        )
    return _hold_out_groups(pairs, settings)


def _is_pair_row(item: object) -> bool:
    return isinstance(item, tuple | list) and len(item) == len(PAIR_COLUMNS)


def _corrupt_questions(questions: Questions) -> Questions:
    """Returns `questions` with each column `corrupted_NAME` in place of `NAME`."""
    examples = []
    for example, origin in zip(questions, questions.origins, strict=True):
        matches = [(_CORRUPTED_COLUMN.fullmatch(name), value) for name, value in example.columns.items()]
        columns = {match[1]: value for match, value in matches if match}
        texts = {
            "answer": list(example.answers),
            "corrupted_question": list_texts(columns.get("question"), f"{origin}: corrupted_question"),
            "corrupted_answer": list_texts(parse_text_list(columns.get("answer")), f"{origin}: corrupted_answer"),
        }
        for name, values in texts.items():
            if len(values) != 1:
                problem = f"{name} has {len(values)} texts" if values else f"there is no {name}"
                raise UserError(
                    f"{origin}: {problem}. {_REQUIREMENT} {describe_columns(example.columns or ['question'])}"
                )
        answer = texts["corrupted_answer"][0]
        all_columns = {**example.columns, **columns}
        examples.append(Example(texts["corrupted_question"][0], (answer,), answer, origin=origin, columns=all_columns))
    return dataclasses.replace(questions, examples=tuple(examples))


def _tokenize_rows(model: ModelSpec, questions: Questions) -> list[Pair]:
    tokenizer = model.text.required_tokenizer
    corrupted_questions = _corrupt_questions(questions)
    texts = [
        (clean.question, clean.target, corrupted.question, corrupted.target)
        for clean, corrupted in zip(questions, corrupted_questions, strict=True)
    ]
    check_texts(tokenizer, [text for row in texts for text in row], "questions and answers of the pairs")
    clean_examples = tokenize_questions(model, questions, needs_answers=True)
    corrupted_examples = tokenize_questions(model, corrupted_questions, needs_answers=True)
    pairs = []
    for row, origin, clean, corrupted in zip(texts, questions.origins, clean_examples, corrupted_examples, strict=True):
        sentinel = find_cloze_sentinel(tokenizer, clean.inputs)
        targets = [_wrap_in_sentinels(model.text, example.target, sentinel) for example in (clean, corrupted)]
        tokens = ContrastPair(clean.inputs, corrupted.inputs, *targets)
        for name, first, second in (("question", tokens.clean, tokens.corrupted), ("answer", *targets)):
            if first == second:
                raise UserError(
                    f"{origin}: {name} and corrupted_{name} have the same tokens. Change one, or remove the pair."
                )
        pairs.append(Pair(row, tokens, origin))
    return pairs


def _wrap_in_sentinels(text: TextCodec, target: Sequence[int], sentinel: int | None) -> list[int]:
    """The answer to a cloze question is the span from its `sentinel` to the next one."""
    if sentinel is None or sentinel in target:
        return list(target)
    tokenizer = text.required_tokenizer
    content = target[len(tokenizer.start_ids) : -1]
    return [*tokenizer.start_ids, sentinel, *content, list_stop_ids(tokenizer, sentinel)[0]]


def _group_by_question(pairs: list[Pair]) -> list[Pair]:
    """Groups pairs that have the same clean question, or that mirror each other and so have the same scores."""
    question_indices: dict[tuple[int, ...], int] = collections.defaultdict(itertools.count().__next__)
    links = [
        (question_indices[tuple(pair.tokens.clean)], question_indices[tuple(pair.tokens.corrupted)]) for pair in pairs
    ]
    shape = (len(question_indices), len(question_indices))
    adjacency = sparse.csr_array((np.ones(len(links)), tuple(np.transpose(links))), shape=shape)
    _, components = sparse.csgraph.connected_components(adjacency.minimum(adjacency.T), directed=False)
    return [pair._replace(group=int(components[clean])) for pair, (clean, _) in zip(pairs, links, strict=True)]


def _build_relation_pairs(text: TextCodec, relations: list[Relation], settings: CircuitSettings) -> list[Pair]:
    """Every match of two facts gets one pattern before any gets a second, and the relations take turns."""
    check_relations(text, relations)
    matches_by_relation = [
        [(relation, match) for match in _match_facts(text, relation, settings.seed)] for relation in relations
    ]
    matches = list(filter(None, itertools.chain.from_iterable(itertools.zip_longest(*matches_by_relation))))

    def iterate_pairs() -> Iterator[Pair]:
        for round_index in range(max(len(relation.patterns) for relation in relations)):
            for group, (relation, (first_pattern, *facts)) in enumerate(matches):
                if round_index < len(relation.patterns):
                    pattern = relation.patterns[(first_pattern + round_index) % len(relation.patterns)]
                    clean, corrupted = reversed(facts) if round_index % 2 else facts
                    yield _fill_pair(text, relation, pattern, clean, corrupted)._replace(group=group)

    return list(itertools.islice(iterate_pairs(), settings.pair_count))


def _match_facts(text: TextCodec, relation: Relation, seed: int) -> list[tuple[int, Fact, Fact]]:
    """Returns numbered, disjoint matches of two facts, whose subjects have equal token counts and objects differ."""
    tokenizer = text.required_tokenizer
    object_counts = collections.Counter(fact.subject for fact in relation.facts)
    facts = [fact for fact in relation.facts if object_counts[fact.subject] == 1]  # a contrast must be a wrong answer
    facts.sort(key=lambda fact: digest_json([seed, *fact]))
    subject_ids = tokenizer.encode_content([fact.subject for fact in facts])
    object_ids = tokenizer.encode_content([fact.object for fact in facts])
    # By token count. The facts in one queue are unmatched because they have the same object.
    queues: dict[int, list[int]] = collections.defaultdict(list)
    matches: list[tuple[int, Fact, Fact]] = []
    for index, fact in enumerate(facts):
        queue = queues[len(subject_ids[index])]
        if queue and object_ids[queue[-1]] != object_ids[index] and subject_ids[queue[-1]] != subject_ids[index]:
            matches.append((len(matches), facts[queue.pop()], fact))
        else:
            queue.append(index)
    if not matches:
        raise UserError(
            f"The relation {relation.name!r} has no two facts with different objects and subjects of equal token "
            f"counts, each with one object. Add facts, or leave it out of {spell_setting('relations')}."
        )
    return matches


def _fill_pair(text: TextCodec, relation: Relation, pattern: str, clean: Fact, corrupted: Fact) -> Pair:
    inputs = encode_queries(text, [(clean.subject, pattern), (corrupted.subject, pattern)])
    objects = encode_objects(text, [clean.object, corrupted.object], is_cloze=OBJECT_PLACEHOLDER in pattern)
    targets = [[*objects.prefix_ids, *ids, objects.stop_ids[0]] for ids in objects.token_ids]
    question, corrupted_question = (fill_pattern(pattern, fact.subject, "<extra_id_0>") for fact in (clean, corrupted))
    texts = question, clean.object, corrupted_question, corrupted.object
    return Pair(texts, ContrastPair(*inputs, *targets), f"{relation.name}: {question!r:.60}")


def _hold_out_groups(pairs: list[Pair], settings: CircuitSettings) -> list[Pair]:
    """Numbers the groups in a random order that depends on their content, and holds out the first ones."""
    texts_by_group = collections.defaultdict(list)
    for pair in pairs:
        texts_by_group[pair.group].append(pair.texts)
    order = sorted(texts_by_group, key=lambda group: digest_json([settings.seed, sorted(texts_by_group[group])]))
    held_out_count = 0
    if settings.held_out_fraction:
        if len(order) < 2:
            raise UserError(
                "No pair can be held out, because all share one clean question or two facts. Add pairs, or set "
                f"{spell_setting('held_out_fraction')} to 0 to measure faithfulness on the pairs that score the edges."
            )
        held_out_count = min(max(round(settings.held_out_fraction * len(order)), 1), len(order) - 1)
    ranks = {group: rank for rank, group in enumerate(order)}
    return [pair._replace(group=ranks[pair.group], is_held_out=ranks[pair.group] < held_out_count) for pair in pairs]
