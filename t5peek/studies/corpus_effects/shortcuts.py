"""The treated and control rows of the three shortcuts (Elazar et al. 2022), from a corpus's counts."""

import bisect
import collections
import itertools
from collections.abc import Iterator, Mapping, Sequence

import pandas as pd

from t5peek.common.hashing import hash_content
from t5peek.data.relations import OBJECT_PLACEHOLDER, Relation

SHORTCUTS = ("cooccurrence", "pattern_preference", "memorisation")
_BIN_UPPER_BOUNDS = (1, 10, 100, 1000)
_BIN_LABELS = ("count 1", "count 2-10", "count 11-100", "count 101-1000", "count over 1000")
_MIN_PATTERN_COUNT = 6  # of a pattern's most frequent object

_Row = tuple[str, str, str, str, bool, str | None]  # the columns of `build_shortcut_rows` after `relation`


def build_shortcut_rows(relations: Sequence[Relation], counts: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Selects the rows from which each shortcut's effect is estimated.

    Args:
        relations: The facts and patterns.
        counts: `Counts.table`.
        seed: Breaks ties, and selects memorisation's control patterns.

    Returns:
        The columns `relation`, `shortcut`, `subject`, `pattern`, `object`, `treated` and `stratum`. The stratum is
        missing where the two most frequent objects are tied.
    """
    counts_by_relation = dict(iter(counts.groupby("relation")))
    rows = []
    for relation in relations:
        relation_counts = counts_by_relation.get(relation.name, counts[:0])
        rows += [(relation.name, *row) for row in _iterate_rows(relation, relation_counts, seed)]
    columns = ["relation", "shortcut", "subject", "pattern", "object", "treated", "stratum"]
    return pd.DataFrame(rows, columns=columns).astype({"treated": bool})


def _iterate_rows(relation: Relation, counts: pd.DataFrame, seed: int) -> Iterator[_Row]:
    subject_counts: dict[str, dict[str, int]] = collections.defaultdict(dict)
    pattern_counts: dict[str, dict[str, int]] = collections.defaultdict(dict)
    sentences = set()
    for kind, subject, pattern, object_, count in counts[["kind", "subject", "pattern", "object", "count"]].to_numpy():
        if kind == "subject_object":
            subject_counts[subject][object_] = count
        elif kind == "pattern_object":
            pattern_counts[pattern][object_] = count
        else:
            sentences.add((subject, pattern, object_))

    def get_count_bin(subject: str, object_: str) -> str:
        return _BIN_LABELS[bisect.bisect_left(_BIN_UPPER_BOUNDS, subject_counts[subject].get(object_, 0))]

    for subject in relation.subjects:
        arms = _select_arms(subject_counts[subject], seed, subject)
        for pattern, (object_, is_treated) in itertools.product(
            relation.patterns + relation.anti_patterns, arms.items()
        ):
            stratum = get_count_bin(subject, object_) if any(arms.values()) else None
            yield "cooccurrence", subject, pattern, object_, is_treated, stratum

    for pattern in relation.patterns:
        if max(pattern_counts[pattern].values(), default=0) < _MIN_PATTERN_COUNT:
            continue
        arms = _select_arms(pattern_counts[pattern], seed, pattern)
        for subject, (object_, is_treated) in itertools.product(relation.subjects, arms.items()):
            stratum = "sentence found" if (subject, pattern, object_) in sentences else "sentence absent"
            yield "pattern_preference", subject, pattern, object_, is_treated, stratum if any(arms.values()) else None

    facts = set(relation.facts)
    cloze_patterns = [pattern for pattern in relation.patterns if OBJECT_PLACEHOLDER in pattern]
    for subject, treated, object_ in sorted(sentences):
        absent_patterns = [pattern for pattern in cloze_patterns if (subject, pattern, object_) not in sentences]
        if not absent_patterns:
            continue
        control = min(absent_patterns, key=lambda pattern: hash_content(seed, subject, treated, object_, pattern))
        truth = "true" if (subject, object_) in facts else "false"
        for pattern in (treated, control):
            stratum = f"{get_count_bin(subject, object_)}, {truth}, {relation.name}: {pattern}"
            yield "memorisation", subject, pattern, object_, pattern == treated, stratum


def _select_arms(object_counts: Mapping[str, int], seed: int, key: str) -> dict[str, bool]:
    """Returns whether each of the two most frequent objects is treated. In a tie neither is."""
    if len(object_counts) < 2:
        return {}
    first, second, *_ = sorted(object_counts, key=lambda name: (-object_counts[name], hash_content(seed, key, name)))
    return {first: object_counts[first] > object_counts[second], second: False}
