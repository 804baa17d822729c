"""Finds subjects, objects and filled patterns in a block of text, sentence by sentence.

A *term* is a tokenized string that the automaton searches for, and a *mention* is one occurrence of a term. A term
includes the space on each side of it, so adjacent mentions share one character.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from ahocorasick_rs import AhoCorasick, Implementation
from scipy import sparse

from t5peek.data.corpus.segmentation import tokenize_terms, tokenize_with_spaces
from t5peek.data.relations import OBJECT_PLACEHOLDER, SUBJECT_PLACEHOLDER, Relation

COUNT_KINDS = ("subject_object", "pattern_object", "sentence")
# The indices of a kind, a relation, and that relation's subject, pattern and object. A kind's unused index is -1.
CountKey = tuple[int, int, int, int, int]

_SUBJECT_OBJECT, _PATTERN_OBJECT, _SENTENCE = range(len(COUNT_KINDS))
_ARTICLES = ("The", "A", "An")


class _Template(NamedTuple):
    """A pattern with its object filled in, as the tokenized text on each side of the subject."""

    relation_index: int
    pattern_index: int
    object_index: int
    left: str
    right: str
    is_object_first: bool
    has_name_at_edge: tuple[bool, bool]  # whether the pattern starts, and ends, with the subject or the object


class Matcher:
    """One Aho-Corasick automaton over the subjects, the objects, and each template's side that has the object.

    Attributes:
        terms: The terms, by term id.
    """

    def __init__(self, relations: Sequence[Relation]) -> None:
        term_ids: dict[str, int] = collections.defaultdict(itertools.count().__next__)
        self._subjects = [_index_by_term_id(relation.subjects, term_ids) for relation in relations]
        self._objects = [_index_by_term_id(relation.objects, term_ids) for relation in relations]
        self._templates: dict[int, list[_Template]] = collections.defaultdict(list)
        for relation_index, relation in enumerate(relations):
            for template in _build_templates(relation_index, relation):
                object_side = template.left if template.is_object_first else template.right
                self._templates[term_ids[object_side]].append(template)
        self.terms = list(term_ids)
        self._is_template = np.isin(np.arange(len(self.terms)), list(self._templates))
        self._subject_relations = self._build_membership_matrix(self._subjects)
        self._object_relations = self._build_membership_matrix(self._objects)
        self._is_subject = self._subject_relations.sum(axis=1) > 0
        self._is_object = self._object_relations.sum(axis=1) > 0
        self._automaton = AhoCorasick(self.terms, implementation=Implementation.ContiguousNFA, store_patterns=False)

    def match_block(self, block: str) -> tuple[sparse.csr_array, list[CountKey], int]:
        """Searches `block`, which consists of complete lines.

        Returns:
            The number of sentences with each subject and object, `[term, term]`; the keys of the other two kinds, once
            for each sentence that matches; and the number of non-blank sentences.
        """
        text, boundaries = tokenize_with_spaces(block)
        matches = self._automaton.find_matches_as_indexes(text, overlapping=True)
        term_ids, starts, ends = np.fromiter(itertools.chain.from_iterable(matches), np.int64).reshape(-1, 3).T
        boundaries = _drop_boundaries_inside_mentions(boundaries, starts, ends)
        sentences = np.searchsorted(boundaries, starts, "right")
        presence = _build_indicator_matrix(sentences, term_ids, (len(boundaries), len(self.terms)))

        offsets = [0, *boundaries.tolist()]
        is_template = self._is_template[term_ids]
        template_mentions = [array[is_template].tolist() for array in (term_ids, starts, ends, sentences)]
        sentence_keys = set()
        for term_id, start, end, sentence in zip(*template_mentions, strict=True):
            present_ids = presence.indices[presence.indptr[sentence] : presence.indptr[sentence + 1]].tolist()
            sentence_span = offsets[sentence], offsets[sentence + 1] + 1
            for key in self._match_templates(text, term_id, (start, end), sentence_span, present_ids):
                sentence_keys.add((sentence, key))
        sentence_count = int((np.diff(offsets) > len(" \n")).sum())
        return self._count_pairs(term_ids, starts, ends, sentences), [key for _, key in sentence_keys], sentence_count

    def expand_pair_counts(self, pair_counts: sparse.csr_array) -> Iterator[tuple[int, ...]]:
        """Yields `(*CountKey, count)` for each subject and object in `pair_counts`, a matrix from `match_block`."""
        pairs = pair_counts.tocoo()
        entries, relations = (self._subject_relations[pairs.row] * self._object_relations[pairs.col]).nonzero()
        columns = (relations, pairs.row[entries], pairs.col[entries], pairs.data[entries])
        for relation, subject_id, object_id, count in zip(*(column.tolist() for column in columns), strict=True):
            for subject_index in self._subjects[relation][subject_id]:
                for object_index in self._objects[relation][object_id]:
                    yield _SUBJECT_OBJECT, relation, subject_index, -1, object_index, count

    def _build_membership_matrix(self, term_ids_by_relation: list[dict[int, list[int]]]) -> sparse.csr_array:
        """Returns which relations have each term, `[term, relation]`."""
        entries = [(term_id, index) for index, term_ids in enumerate(term_ids_by_relation) for term_id in term_ids]
        rows, columns = np.array(entries).T
        return _build_indicator_matrix(rows, columns, (len(self.terms), len(term_ids_by_relation)))

    def _match_templates(
        self, text: str, term_id: int, span: tuple[int, int], sentence_span: tuple[int, int], present_ids: list[int]
    ) -> Iterator[CountKey]:
        """Any words between a template's sides count as `pattern_object`. A known subject also counts as `sentence`."""
        start, end = span
        sentence_start, sentence_end = sentence_span
        for relation, pattern, object_, left, right, is_object_first, has_name_at_edge in self._templates[term_id]:
            offset = text.find(right, end, sentence_end) if is_object_first else text.find(left, sentence_start, start)
            if offset < 0:
                continue
            yield _PATTERN_OBJECT, relation, -1, pattern, object_
            subjects = self._subjects[relation]
            for subject_id in filter(subjects.__contains__, present_ids):
                phrase = left + self.terms[subject_id][1:] + right[1:]
                if _contains_standalone_phrase(text[sentence_start:sentence_end], phrase, has_name_at_edge):
                    for subject in subjects[subject_id]:
                        yield _SENTENCE, relation, subject, pattern, object_

    def _count_pairs(
        self, term_ids: np.ndarray, starts: np.ndarray, ends: np.ndarray, sentences: np.ndarray
    ) -> sparse.csr_array:
        """Counts the sentences with disjoint mentions of a subject and an object: "Fiat Uno" does not count "Fiat"."""
        # A group is all mentions of one term in one sentence.
        order = np.lexsort((ends, term_ids, sentences))
        group_offsets = np.flatnonzero(np.diff((sentences * len(self.terms) + term_ids)[order], prepend=-1))
        first_mentions = order[group_offsets]
        last_mentions = order[np.append(group_offsets, len(order))[1:] - 1]
        group_terms = term_ids[first_mentions]

        def locate_groups(is_selected_term: np.ndarray) -> sparse.csr_array:
            groups = np.flatnonzero(is_selected_term[group_terms])
            shape = len(group_terms), sentences.max(initial=0) + 1
            return _build_indicator_matrix(groups, sentences[first_mentions[groups]], shape)

        subject_groups, object_groups = (locate_groups(self._is_subject) @ locate_groups(self._is_object).T).nonzero()
        first_ends = ends[first_mentions] - 1
        last_starts = starts[last_mentions]
        is_disjoint = first_ends[subject_groups] <= last_starts[object_groups]
        is_disjoint |= first_ends[object_groups] <= last_starts[subject_groups]
        rows = group_terms[subject_groups[is_disjoint]]
        columns = group_terms[object_groups[is_disjoint]]
        # Keeping only pairs within a relation stops the total's size from growing with the corpus.
        is_related = (self._subject_relations[rows] * self._object_relations[columns]).sum(axis=1) > 0
        ones = np.ones(is_related.sum(), np.int64)
        return sparse.csr_array((ones, (rows[is_related], columns[is_related])), (len(self.terms),) * 2)


def _build_indicator_matrix(rows: np.ndarray, columns: np.ndarray, shape: tuple[int, int]) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), shape)


def _drop_boundaries_inside_mentions(boundaries: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """A period inside a name, as in "Warner Bros. Records", does not end a sentence."""
    opened = np.bincount(np.searchsorted(boundaries, starts, "right"), minlength=len(boundaries) + 1)
    closed = np.bincount(np.searchsorted(boundaries, ends - 2, "right"), minlength=len(boundaries) + 1)
    return boundaries[(opened - closed).cumsum()[:-1] == 0]


def _contains_standalone_phrase(sentence: str, phrase: str, has_name_at_edge: tuple[bool, bool]) -> bool:
    """Ignores an occurrence inside a longer name: "South Sudan is in Africa" is not about Sudan."""
    start = sentence.find(phrase)
    while start >= 0:
        previous_word = sentence[:start].rpartition(" ")[2]
        next_word = sentence[start + len(phrase) :].partition(" ")[0]
        neighbors = itertools.compress((previous_word, next_word), has_name_at_edge)
        if not any(word == "-" or (word[:1].isupper() and word not in _ARTICLES) for word in neighbors):
            return True
        start = sentence.find(phrase, start + 1)
    return False


def _index_by_term_id(names: Sequence[str], term_ids: dict[str, int]) -> dict[int, list[int]]:
    """Returns the indices in `names` for each term id. Different names can have the same tokens."""
    indices = collections.defaultdict(list)
    for index, term in enumerate(tokenize_terms(names)):
        indices[term_ids[term]].append(index)
    return dict(indices)


def _build_templates(relation_index: int, relation: Relation) -> Iterator[_Template]:
    placeholders = (SUBJECT_PLACEHOLDER, OBJECT_PLACEHOLDER)
    for pattern_index, pattern in enumerate(relation.patterns):
        if OBJECT_PLACEHOLDER not in pattern:  # a question
            continue
        pattern = pattern.strip().rstrip(" .!?")  # the sentence may continue after it
        before, after = pattern.split(SUBJECT_PLACEHOLDER)
        is_object_first = OBJECT_PLACEHOLDER in before
        has_name_at_edge = pattern.startswith(placeholders), pattern.endswith(placeholders)
        lefts = tokenize_terms([before.replace(OBJECT_PLACEHOLDER, name) for name in relation.objects])
        rights = tokenize_terms([after.replace(OBJECT_PLACEHOLDER, name) for name in relation.objects])
        for object_index, (left, right) in enumerate(zip(lefts, rights, strict=True)):
            yield _Template(relation_index, pattern_index, object_index, left, right, is_object_first, has_name_at_edge)
