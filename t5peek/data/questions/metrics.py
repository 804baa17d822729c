"""Exact match and F1, as the SQuAD and TriviaQA evaluation scripts define them."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

from t5peek.common.arguments import check_choice

Normalizer = Callable[[str], str]

_ARTICLES = re.compile(r"\b(a|an|the)\b")
_DELETE_PUNCTUATION = str.maketrans("", "", string.punctuation)
_PUNCTUATION_TO_SPACE = str.maketrans(dict.fromkeys(string.punctuation + "\u2018\u2019\u00b4", " "))
_SENTENCE_PUNCTUATION = ".,;:!?()[]{}\"'"


def normalize_squad(text: str) -> str:
    """Returns `text` in lower case, without punctuation, articles or extra whitespace."""
    return _remove_articles(text.lower().translate(_DELETE_PUNCTUATION))


def normalize_triviaqa(text: str) -> str:
    """Returns `text` as `normalize_squad` does, except that punctuation separates words."""
    return _remove_articles(text.lower().translate(_PUNCTUATION_TO_SPACE))


NORMALIZERS: dict[str, Normalizer] = {"squad": normalize_squad, "triviaqa": normalize_triviaqa}


def get_normalizer(name: str | None, default: Normalizer) -> Normalizer:
    """Returns `NORMALIZERS[name]`, or `default` if `name` is None. Raises `UserError` for an unknown name."""
    if name is None:
        return default
    check_choice("normalization", name, NORMALIZERS, "ANSWER_MATCHING")
    return NORMALIZERS[name]


def canonicalize_text(text: str) -> str:
    """Returns `text` in NFKC, as T5's tokenizer does, but keeps the acute accent, which is TriviaQA punctuation."""
    return "\u00b4".join(unicodedata.normalize("NFKC", part) for part in text.split("\u00b4"))


def split_words(text: str, normalize: Normalizer) -> list[str]:
    """Returns the words by which `text` is compared under `normalize`. Only blank text has none."""
    return _normalize_text(text, normalize).split() or _split_literal_words(text)


def is_exact_match(prediction: str, answers: Sequence[str], normalize: Normalizer) -> bool:
    """Returns whether `prediction` equals one of `answers` under `normalize`."""
    return any(predicted == gold for predicted, gold in _iterate_word_pairs(prediction, answers, normalize))


def compute_f1(prediction: str, answers: Sequence[str], normalize: Normalizer) -> float:
    """Returns the highest word-level F1, from 0 to 1, of `prediction` against one of `answers` under `normalize`."""
    scores = (
        2 * (Counter(predicted) & Counter(gold)).total() / (len(predicted) + len(gold))
        for predicted, gold in _iterate_word_pairs(prediction, answers, normalize)
    )
    return max(scores, default=0.0)


def can_still_match(prefix: str, answers: Sequence[str], normalize: Normalizer) -> bool:
    """Returns False only if no continuation of `prefix` equals one of `answers` under `normalize`."""
    prefix = prefix.rstrip("\ufffd")  # an incomplete UTF-8 sequence
    # A final "t" or "th" may become the article "the", which normalization removes.
    prefixes = tuple({_strip_diacritics(_normalize_text(prefix + suffix, normalize)) for suffix in ("", "e", "he")})
    gold_texts = (_strip_diacritics(_normalize_text(answer, normalize)) for answer in answers)
    return any(not gold or gold.startswith(prefixes) for gold in gold_texts)


def compute_answer_metrics(
    targets: Sequence[Sequence[str]], predictions: Sequence[str], *, normalize: Normalizer = normalize_squad
) -> dict[str, float]:
    """Computes a closed-book Task's metrics. seqio requires the names of the first two parameters.

    Args:
        targets: Each example's accepted answers.
        predictions: Each example's predicted answer.
        normalize: Is applied to both before they are compared.

    Returns:
        The mean `exact_match` and `f1`, from 0 to 100.
    """
    pairs = list(zip(predictions, targets, strict=True))
    return {
        name: 100 * fmean(metric(prediction, answers, normalize) for prediction, answers in pairs)
        for name, metric in (("exact_match", is_exact_match), ("f1", compute_f1))
    }


def _remove_articles(text: str) -> str:
    return " ".join(_ARTICLES.sub(" ", text).split())


def _normalize_text(text: str, normalize: Normalizer) -> str:
    return normalize(canonicalize_text(text))


def _strip_diacritics(text: str) -> str:
    """A later combining mark changes the letter before it, so prefixes are compared without these marks."""
    decomposed = unicodedata.normalize("NFD", text.casefold())
    return "".join(character for character in decomposed if not unicodedata.combining(character))


def _split_literal_words(text: str) -> list[str]:
    """Keeps articles and symbols. Strips the punctuation around words, unless the text has nothing else."""
    words = canonicalize_text(text).lower().split()
    stripped_words = (word.strip(_SENTENCE_PUNCTUATION) for word in words)
    return list(filter(None, stripped_words)) or words


def _iterate_word_pairs(
    prediction: str, answers: Sequence[str], normalize: Normalizer
) -> Iterator[tuple[list[str], list[str]]]:
    """Yields the predicted words and the gold words for each answer.

    An answer such as "A", "A+" or "The The" normalizes to the empty string. The official scripts then accept an empty
    prediction, which would reward a pruned model that outputs nothing. Such an answer keeps its articles and symbols.
    """
    predicted = _normalize_text(prediction, normalize).split()
    for answer in answers:
        if gold := _normalize_text(answer, normalize).split():
            yield predicted, gold
        elif gold := _split_literal_words(answer):
            yield _split_literal_words(prediction), gold
