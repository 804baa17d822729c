"""The metrics that `METRICS` may name. This module imports its libraries on first use, so `--help` can use it.

A metric computes additive statistics for each answer, and its value from their sums. Corpus-level metrics such as BLEU
can then be resampled and restricted to subsets like means.
"""

import dataclasses
import functools
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from types import SimpleNamespace
from typing import Any

Statistics = Sequence[float]

SHORT_ANSWER_METRICS = ("exact_match", "f1")
TRANSLATION_METRICS = ("chrf", "bleu")
SUMMARY_METRICS = ("rouge", "rouge1", "rouge2")


def _compute_mean(sums: Statistics) -> float:
    return sums[0] / sums[1]


@dataclasses.dataclass(frozen=True)
class Metric:
    """A measure of answer quality, from 0 to 1. Tables show it from 0 to 100.

    Attributes:
        name: In `METRICS`, and of its table column.
        phrase: Its name within a sentence.
        compute_statistics: Takes one row of grades, as a named tuple, and that question's reference texts.
        compute_value: Takes the statistics' sums over questions. The default suits a score followed by a 1.
        compute_single_value: Takes one question's statistics, if `compute_value` does not suit a single answer.
        needs_answers: Whether the references are the accepted answers, and not the unpruned model's prediction.
        is_binary: Whether each answer scores 0 or 1.
        is_normalized: Whether answers are compared under `ANSWER_MATCHING`, and so without letter case.
    """

    name: str
    phrase: str
    compute_statistics: Callable[[Any, Sequence[str]], Statistics]
    compute_value: Callable[[Statistics], float] = _compute_mean
    compute_single_value: Callable[[Statistics], float] | None = None
    needs_answers: bool = True
    is_binary: bool = False
    is_normalized: bool = False

    @property
    def label(self) -> str:
        """The name in a heading or on an axis. "chrF" keeps its letter case."""
        return self.phrase.capitalize() if self.phrase.islower() else self.phrase


def is_wide_character(character: str) -> bool:
    """Returns whether `character` is of an East Asian script, most of which put no spaces between words."""
    return unicodedata.east_asian_width(character) == "W"


def _split_rouge_words(text: str) -> list[str]:
    """Equals rouge-score's tokenizer on ASCII text. That one would delete the letters of every other alphabet."""
    characters = []
    for character in unicodedata.normalize("NFKC", text).lower():
        if unicodedata.category(character)[0] not in "LMN":
            characters.append(" ")
        else:
            characters.append(f" {character} " if is_wide_character(character) else character)
    return "".join(characters).split()


@functools.cache
def _create_rouge_scorer(variant: str) -> Any:
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer([variant], tokenizer=SimpleNamespace(tokenize=_split_rouge_words))


def _compute_rouge_statistics(variant: str, grade: Any, references: Sequence[str]) -> Statistics:
    return _create_rouge_scorer(variant).score_multi(references, grade.prediction)[variant].fmeasure, 1


@functools.cache
def _create_sacrebleu_scorer(name: str, **options: Any) -> Any:
    import sacrebleu

    return getattr(sacrebleu, name)(**options)


def _compute_chrf_statistics(grade: Any, references: Sequence[str]) -> Statistics:
    scorer = _create_sacrebleu_scorer("CHRF")
    return scorer._extract_corpus_statistics([grade.prediction], [[reference] for reference in references])[0]


def _compute_chrf(sums: Statistics) -> float:
    return _create_sacrebleu_scorer("CHRF")._compute_f_score(sums) / 100


def _compute_bleu_statistics(grade: Any, references: Sequence[str]) -> Statistics:
    score = _create_sacrebleu_scorer("BLEU", effective_order=True).sentence_score(grade.prediction, references)
    return score.sys_len, score.ref_len, *score.counts, *score.totals


def _compute_bleu(sums: Statistics, *, effective_order: bool = False) -> float:
    compute_bleu = _create_sacrebleu_scorer("BLEU").compute_bleu
    lengths = round(sums[0]), round(sums[1])  # sacrebleu requires integers, and a mean over seeds may be none
    score = compute_bleu(
        list(sums[2:6]), list(sums[6:]), *lengths, smooth_method="exp", effective_order=effective_order
    )
    return score.score / 100


EXACT_MATCH = Metric(
    "exact_match", "exact match", lambda grade, _: (grade.correct, 1), is_binary=True, is_normalized=True
)
METRICS = {
    metric.name: metric
    for metric in (
        EXACT_MATCH,
        Metric("f1", "F1", lambda grade, _: (grade.f1, 1), is_normalized=True),
        Metric("chrf", "chrF", _compute_chrf_statistics, _compute_chrf),
        Metric(
            "bleu",
            "BLEU",
            _compute_bleu_statistics,
            _compute_bleu,
            functools.partial(_compute_bleu, effective_order=True),
        ),
        Metric("rouge", "ROUGE-L", functools.partial(_compute_rouge_statistics, "rougeL")),
        Metric("rouge1", "ROUGE-1", functools.partial(_compute_rouge_statistics, "rouge1")),
        Metric("rouge2", "ROUGE-2", functools.partial(_compute_rouge_statistics, "rouge2")),
        Metric(
            "agreement",
            "agreement",
            lambda grade, references: (grade.prediction in references, 1),
            needs_answers=False,
            is_binary=True,
        ),
        Metric("agreement_chrf", "chrF agreement", _compute_chrf_statistics, _compute_chrf, needs_answers=False),
    )
}


def list_metrics(names: Iterable[object]) -> list[Metric]:
    """Returns the metrics among `names`, such as a result table's columns, in order. The first is the task's."""
    return [METRICS[name] for name in map(str, names) if name in METRICS]


def get_task_metric(names: Iterable[object]) -> Metric:
    """Returns the first of `list_metrics(names)`, or exact match if there is none."""
    return next(iter(list_metrics(names)), EXACT_MATCH)
