"""Counts the sentences that contain a subject and an object, a pattern and an object, or a filled pattern."""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import joblib
import numpy as np
import pandas as pd
from etils import epath
from scipy import sparse

from t5peek.common.progress import create_progress_bar
from t5peek.common.step_cache import Arrays, StepCache
from t5peek.common.storage import make_path
from t5peek.data.corpus.matching import COUNT_KINDS, CountKey, Matcher
from t5peek.data.corpus.reader import iterate_text_blocks
from t5peek.data.relations import Relation

COUNT_KEYS = ["kind", "relation", "subject", "pattern", "object"]
_MAX_SERIAL_BYTES = 2**22  # one process counts this much before workers would have started
_get_matcher = functools.lru_cache(maxsize=1)(Matcher)  # each worker builds it once


class Counts(NamedTuple):
    """The result of counting a corpus.

    Attributes:
        table: The columns `COUNT_KEYS` and `count`, which is never 0. A key that a kind does not use is empty.
        files: A row for each file, with the columns `file`, `characters` and `sentences`.
    """

    table: pd.DataFrame
    files: pd.DataFrame


def count_corpus(
    files: Sequence[epath.Path],
    relations: Sequence[Relation],
    *,
    text_field: str = "text",
    step_cache: StepCache | None = None,
) -> Counts:
    """Counts on all CPU cores. With fewer files than cores, each file's blocks are sharded across cores.

    Args:
        files: Text or JSON Lines files.
        relations: The subjects, objects and patterns to search for.
        text_field: The field of a JSON record that holds its text.
        step_cache: Stores one step for each file.

    Returns:
        The counts, summed over `files`.
    """
    step_cache = step_cache or StepCache()
    relations = tuple(relations)
    pending_files = [path for index, path in enumerate(files) if not step_cache.contains(f"count-{index}")]
    pending_bytes = sum(path.stat().length for path in pending_files)
    worker_count = joblib.cpu_count() if pending_bytes > _MAX_SERIAL_BYTES else 1
    shard_count = max(worker_count // max(len(pending_files), 1), 1)
    jobs = (
        joblib.delayed(_count_shard)(str(path), relations, text_field, shard_index, shard_count)
        for path in pending_files
        for shard_index in range(shard_count)
    )
    shard_results = joblib.Parallel(worker_count, return_as="generator", batch_size=1)(jobs)

    def gather_next_file() -> Arrays:
        rows, sizes = zip(*itertools.islice(shard_results, shard_count), strict=True)
        return {"rows": np.concatenate(rows), "sizes": np.sum(sizes, axis=0)}

    totals: collections.Counter[CountKey] = collections.Counter()
    file_rows = []
    with create_progress_bar("counting", len(files), "file") as progress:
        for index, path in enumerate(files):
            arrays = step_cache.get_or_compute(f"count-{index}", gather_next_file, phase="counting")
            for *key, count in arrays["rows"].tolist():
                totals[tuple(key)] += count
            file_rows.append((str(path), *arrays["sizes"]))
            progress.update()
    list(shard_results)  # exhausting the generator lets the pool shut down
    file_table = pd.DataFrame(file_rows, columns=["file", "characters", "sentences"])
    return Counts(_build_count_table(totals, relations), file_table)


def add_counts(parts: Sequence[Counts]) -> Counts:
    """Returns the sum of `parts`, which are the counts of different files."""
    tables, files = zip(*parts, strict=True)
    table = pd.concat(tables).astype({"count": int}).groupby(COUNT_KEYS, as_index=False)[["count"]].sum()
    return Counts(table, pd.concat(files, ignore_index=True))


def _count_shard(
    path: str, relations: tuple[Relation, ...], text_field: str, shard_index: int, shard_count: int
) -> tuple[np.ndarray, list[int]]:
    """Returns rows of `(*CountKey, count)`, and the numbers of characters and sentences."""
    matcher = _get_matcher(relations)
    pair_counts = sparse.csr_array((len(matcher.terms),) * 2, dtype=np.int64)
    key_counts = collections.Counter[CountKey]()
    character_count = sentence_count = 0
    for block in iterate_text_blocks(make_path(path), text_field, shard_index=shard_index, shard_count=shard_count):
        block_pair_counts, keys, block_sentence_count = matcher.match_block(block)
        pair_counts += block_pair_counts
        key_counts.update(keys)
        character_count += len(block)
        sentence_count += block_sentence_count
    rows = [*matcher.expand_pair_counts(pair_counts), *((*key, count) for key, count in key_counts.items())]
    return np.array(rows, np.int64).reshape(-1, 6), [character_count, sentence_count]


def _build_count_table(totals: collections.Counter[CountKey], relations: Sequence[Relation]) -> pd.DataFrame:
    rows = []
    for (kind, relation_index, subject_index, pattern_index, object_index), count in sorted(totals.items()):
        relation = relations[relation_index]
        subject = relation.subjects[subject_index] if subject_index >= 0 else ""
        pattern = relation.patterns[pattern_index] if pattern_index >= 0 else ""
        rows.append((COUNT_KINDS[kind], relation.name, subject, pattern, relation.objects[object_index], count))
    return pd.DataFrame(rows, columns=[*COUNT_KEYS, "count"])
