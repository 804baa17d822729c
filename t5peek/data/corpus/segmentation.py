"""Separates words and punctuation by single spaces, so that substring matches fall on word boundaries."""

import functools
import re
import unicodedata
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

_SPACE, _WORD_CHARACTER, _PUNCTUATION = range(3)
_MAX_CODE_POINT = 0x20000  # higher code points are treated like this one, an ideograph
_ABBREVIATIONS = ("[A-Z]", "Mr", "Mrs", "Ms", "Dr", "Prof", "St", "Mt", "Jr", "Sr", "Gen", "Col", "Rev", "vs")
_SENTENCE_END = re.compile(
    r"[.!?]"
    + "".join(rf"(?<!\b{abbreviation}\.)" for abbreviation in _ABBREVIATIONS)
    + r"""(?:["'\u201d\u00bb)\]]|\[\d+\])*+"""  # closing punctuation and footnotes
    + r"""(?=[^\S\n](?:["'\u201c\u201e\u00ab(\[]|[^\S\n])*+([^\W\d_a-z]))"""  # the next letter
)


def tokenize_with_spaces(text: str) -> tuple[str, Int[np.ndarray, " sentences"]]:
    """Splits `text` into tokens and sentences. A newline is a token, and ends a sentence.

    Returns:
        The text with one space on each side of every token, and the offset in it of the space after each sentence.
    """
    # Line by line, since one combining mark would otherwise send the entire text through NFC's slow path.
    lines = [unicodedata.normalize("NFC", line) for line in text.split("\n")]
    text = "\n".join(lines).replace("\u2019", "'") + "\n"
    code_points = np.frombuffer(text.encode("utf-32-le", "replace"), np.uint32)
    classes = _build_character_classes().take(code_points, mode="clip")
    is_kept = classes != _SPACE
    is_word = classes == _WORD_CHARACTER
    # A kept character occupies two output positions, for a space and itself, or one if it continues a word.
    widths = 2 * is_kept.astype(np.int8)
    widths[1:] -= is_word[1:] & is_word[:-1]
    end_offsets = widths.cumsum(dtype=np.int32)
    output = np.full(end_offsets[-1] + 1, ord(" "), np.uint32)
    output[end_offsets[is_kept] - 1] = code_points[is_kept]

    terminators = np.array([match.end() - 1 for match in _SENTENCE_END.finditer(text) if match[1].isupper()], int)
    newlines = np.flatnonzero(code_points == ord("\n"))
    return output.tobytes().decode("utf-32-le"), end_offsets[np.sort(np.append(terminators, newlines))]


def tokenize_terms(terms: Sequence[str]) -> list[str]:
    """Returns each of `terms` as `tokenize_with_spaces` writes it, with a leading and a trailing space."""
    text, _ = tokenize_with_spaces("\n".join(term.replace("\n", " ") for term in terms))
    return text.split("\n")[: len(terms)]


@functools.cache
def _build_character_classes() -> np.ndarray:
    categories = np.array([unicodedata.category(chr(code_point))[0] for code_point in range(_MAX_CODE_POINT + 1)])
    classes = np.where(np.isin(categories, ["L", "N", "M"]), _WORD_CHARACTER, _PUNCTUATION).astype(np.uint8)
    classes[categories == "Z"] = _SPACE
    classes[list(b"\t\r\v\f")] = _SPACE
    return classes
