"""Facts and the patterns that query them, in ParaRel's layout: directories with one file for each relation."""

import dataclasses
import itertools
import os
import re
from collections.abc import Collection, Iterable
from functools import cached_property
from typing import NamedTuple

import pandas as pd
from etils import epath

from t5peek.common.arguments import check_limit, list_names, spell_setting
from t5peek.common.constants import MAX_OBJECTS, MAX_PATTERNS
from t5peek.common.errors import UserError
from t5peek.common.storage import make_path
from t5peek.data.formats.tables import TABLE_EXTENSIONS
from t5peek.data.formats.text_fields import read_text_fields
from t5peek.data.formats.text_files import DEMO_DIRECTORY, get_extension
from t5peek.tokenization.sentinels import MASK_TOKEN

OptionalDirectory = str | os.PathLike[str] | None

SUBJECT_PLACEHOLDER = "[X]"
OBJECT_PLACEHOLDER = "[Y]"
PREDICTION_COLUMNS = ["relation", "subject", "object", "pattern", "prediction"]
MAX_FACTS = 200_000  # of one relation
MAX_FILLED_PATTERNS = 5_000_000

_PREFERRED_EXTENSIONS = (".jsonl", ".json", ".csv", ".tsv")  # to a workbook or other source of the same name
_IGNORED_FILE = re.compile(r"\.|~\$|(readme|licen[cs]e)\b.*\.txt", re.IGNORECASE)  # ~$ marks Excel's lock files
_PLACEHOLDER = re.compile(r"\[[XY]\]", re.IGNORECASE)
_OBJECT_PLACEHOLDER_ALIAS = re.compile(rf"{MASK_TOKEN.pattern}|<extra_id_0>|_{{3,}}", re.IGNORECASE)
_UNKNOWN_PLACEHOLDER = re.compile(r"\[(?![XY]\])[A-Z_]+\]|\{\w*\}|<\w+>")


class Fact(NamedTuple):
    """A `subject` and its `object` under a relation, such as ("France", "Paris")."""

    subject: str
    object: str


@dataclasses.dataclass(frozen=True)
class Relation:
    """The facts of one relation, and the patterns that express it.

    Attributes:
        name: The name of its files, such as "P19".
        patterns: Paraphrases with [X] for the subject and [Y] for the object.
        facts: The (subject, object) pairs.
        anti_patterns: Patterns that resemble `patterns` and express another relation.
        objects: The candidate answers. The default is the sorted objects of `facts`.
    """

    name: str
    patterns: tuple[str, ...]
    facts: tuple[Fact, ...]
    anti_patterns: tuple[str, ...] = ()
    objects: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "objects", self.objects or tuple(sorted({fact.object for fact in self.facts})))

    @cached_property
    def subjects(self) -> tuple[str, ...]:
        """The distinct subjects, in the order of `facts`."""
        return tuple(dict.fromkeys(fact.subject for fact in self.facts))


def fill_pattern(pattern: str, subject: str, object_: str) -> str:
    """Returns `pattern` with `subject` and `object_` substituted in one pass, since a subject may contain "[Y]"."""
    return _PLACEHOLDER.sub(lambda match: subject if match[0] == SUBJECT_PLACEHOLDER else object_, pattern)


def load_relations(
    patterns: OptionalDirectory = None,
    facts: OptionalDirectory = None,
    anti_patterns: OptionalDirectory = None,
    *,
    names: Collection[str] | None = None,
    limit: int | None = None,
) -> list[Relation]:
    """Loads the relations that have a file in both `patterns` and `facts`, or the built-in ones without either.

    Args:
        patterns: A directory of tables with a `pattern` column.
        facts: A directory of tables with `subject` and `object` columns.
        anti_patterns: A directory like `patterns`.
        names: The relations to load. The default is all.
        limit: Keeps only this many facts of each relation. The objects of all its facts remain candidates.

    Returns:
        The relations, sorted by name.

    Raises:
        UserError: A directory or file is missing or invalid, or a name is unknown.
    """
    check_limit(limit)
    names = list_names(names)
    if (patterns is None) != (facts is None):
        raise UserError(
            f"{spell_setting('patterns')} and {spell_setting('facts')} go together."
            " Give both directories, or neither for the built-in example."
        )
    if patterns is None or facts is None:
        patterns = DEMO_DIRECTORY / "patterns"
        facts = DEMO_DIRECTORY / "facts"
        anti_patterns = anti_patterns or DEMO_DIRECTORY / "anti_patterns"
    pattern_files = _index_relation_files(patterns)
    fact_files = _index_relation_files(facts)
    anti_pattern_files = _index_relation_files(anti_patterns) if anti_patterns else {}
    available = {key: _get_relation_name(path) for key, path in pattern_files.items() if key in fact_files}
    if not available:
        raise UserError(f"No file in {patterns} matches a file name in {facts}. Name both by relation: P19.jsonl.")
    if anti_patterns and available.keys().isdisjoint(anti_pattern_files):
        raise UserError(f"No file in {anti_patterns} matches a file name in {patterns}. Name each after its relation.")
    if unknown := [name for name in names if name.casefold() not in available]:
        raise UserError(f"There is no relation {unknown[0]!r}. The relations are {', '.join(available.values()):.400}.")

    relations = []
    filled_pattern_count = 0
    for key in sorted({name.casefold() for name in names} or available):
        relation = _read_relation(pattern_files[key], fact_files[key], anti_pattern_files.get(key))
        relation = dataclasses.replace(relation, facts=relation.facts[:limit])
        filled_pattern_count += len(relation.facts) * len(relation.patterns + relation.anti_patterns)
        if filled_pattern_count > MAX_FILLED_PATTERNS:
            raise UserError(
                f"Facts times patterns exceed {MAX_FILLED_PATTERNS:,}."
                f" Set {spell_setting('names', 'RELATIONS')} or {spell_setting('limit')}."
            )
        relations.append(relation)
    return relations


def list_relations(source: Relation | Iterable[Relation]) -> list[Relation]:
    """Returns `source`, a user's argument, as a non-empty list of relations. Raises `UserError` if it is not one."""
    items = list(source) if isinstance(source, Iterable) else [source]
    if not items or not all(isinstance(item, Relation) for item in items):
        raise UserError(f"Give the relations that t5peek.relations returns, not {source!r:.60}.")
    return items


def list_unmatched_relations(patterns: OptionalDirectory, facts: OptionalDirectory) -> list[str]:
    """Returns the names of the relations that have a file in only one of the directories `patterns` and `facts`."""
    if patterns is None or facts is None:
        return []
    pattern_files = _index_relation_files(patterns)
    fact_files = _index_relation_files(facts)
    all_files = pattern_files | fact_files
    return sorted(_get_relation_name(all_files[key]) for key in pattern_files.keys() ^ fact_files.keys())


def read_predictions(path: str | os.PathLike[str]) -> pd.DataFrame:
    """Returns any model's predictions from the file `path`, with the `PREDICTION_COLUMNS` that `consistency` writes."""
    rows = read_text_fields(make_path(path), PREDICTION_COLUMNS, nullable_fields=["prediction"])
    table = pd.DataFrame([texts for texts, _ in rows], columns=PREDICTION_COLUMNS)
    if table.empty:
        raise UserError(f"{path} has no predictions. Each row needs: {', '.join(PREDICTION_COLUMNS)}.")
    return table


def _get_relation_name(path: epath.Path) -> str:
    return re.sub(r"\.\w+(\.gz)?$", "", path.name, flags=re.IGNORECASE)


def _is_preferred(path: epath.Path) -> bool:
    return get_extension(path) in _PREFERRED_EXTENSIONS


def _index_relation_files(location: str | os.PathLike[str]) -> dict[str, epath.Path]:
    """Returns a directory's data files by case-folded relation name."""
    directory = make_path(location)
    if not directory.is_dir():
        raise UserError(f"{directory} is not a directory. Give one with a file for each relation, such as P19.jsonl.")
    files: dict[str, epath.Path] = {}
    for path in sorted(directory.iterdir(), key=lambda path: (not _is_preferred(path), path.name)):
        if get_extension(path) in TABLE_EXTENSIONS and not _IGNORED_FILE.match(path.name):
            other_path = files.setdefault(_get_relation_name(path).casefold(), path)
            if other_path != path and _is_preferred(other_path) == _is_preferred(path):
                raise UserError(f"{other_path} and {path.name} belong to the same relation. Keep one.")
    return files


def _read_relation(pattern_file: epath.Path, fact_file: epath.Path, anti_pattern_file: epath.Path | None) -> Relation:
    patterns = _read_patterns(pattern_file)
    anti_patterns = _read_patterns(anti_pattern_file) if anti_pattern_file else ()
    # The published anti-pattern files include the relation's own patterns, with different spacing.
    pattern_words = set(map(_extract_words, patterns))
    anti_patterns = tuple(pattern for pattern in anti_patterns if _extract_words(pattern) not in pattern_words)
    relation = Relation(_get_relation_name(pattern_file), patterns, _read_facts(fact_file), anti_patterns)
    if len(relation.objects) > MAX_OBJECTS:
        raise UserError(f"{fact_file} has more than {MAX_OBJECTS:,} objects. Split the relation.")
    return relation


def _extract_words(pattern: str) -> tuple[str, ...]:
    return tuple(re.findall(r"\w+", pattern.casefold()))


def _read_patterns(path: epath.Path) -> tuple[str, ...]:
    patterns: list[str] = []
    for (text,), origin in read_text_fields(path, ["pattern"]):
        pattern = _OBJECT_PLACEHOLDER_ALIAS.sub(OBJECT_PLACEHOLDER, text)
        pattern = _PLACEHOLDER.sub(lambda match: match[0].upper(), pattern)
        if placeholder := _UNKNOWN_PLACEHOLDER.search(pattern):
            raise UserError(
                f"{origin}: {text!r:.80} has the placeholder {placeholder[0]}, which would go to the model as text. "
                "Write [X] for the subject and [Y] for the object."
            )
        if pattern.count(SUBJECT_PLACEHOLDER) != 1 or pattern.count(OBJECT_PLACEHOLDER) > 1:
            raise UserError(
                f"{origin}: {text!r:.80} needs one [X] for the subject, and at most one [Y] for the object."
            )
        if pattern not in patterns:
            patterns.append(pattern)
        if len(patterns) > MAX_PATTERNS:
            raise UserError(f"{path} has more than {MAX_PATTERNS} patterns. Remove some.")
    if not patterns:
        raise UserError(f"{path} has no patterns. Add one, such as: [X] was born in [Y].")
    return tuple(patterns)


def _read_facts(path: epath.Path) -> tuple[Fact, ...]:
    rows = itertools.islice(read_text_fields(path, ["subject", "object"], list_field="object"), MAX_FACTS + 1)
    facts = [Fact(*texts) for texts, _ in rows]
    if len(facts) > MAX_FACTS:
        raise UserError(f"{path} has more than {MAX_FACTS:,} facts. Split the relation, or take a sample.")
    if not facts:
        raise UserError(f"{path} has no facts. Add rows with a subject and an object.")
    return tuple(dict.fromkeys(facts))
