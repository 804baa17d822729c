"""`Sentence` and `Treebank`, and the parsing that the word-per-line formats share."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

MISSING_LABELS = ("_", "")


@dataclasses.dataclass(frozen=True)
class Sentence:
    """A sentence with labelled words.

    Attributes:
        words: The words and punctuation marks.
        labels: By property, each word's label, or None for a word without one.
        origin: Locates the sentence in messages.
        attached: The indices of the words that follow no space, besides closing punctuation and clitics.
    """

    words: Sequence[str]
    labels: Mapping[str, Sequence[str | None]]
    origin: str = dataclasses.field(default="", compare=False, repr=False)
    attached: Collection[int] = ()


@dataclasses.dataclass(frozen=True)
class Treebank:
    """Sentences that are labelled with the same properties.

    Attributes:
        properties: The selected keys of every sentence's `labels`.
        sentences: The sentences, in file order.
    """

    properties: tuple[str, ...]
    sentences: Sequence[Sentence] = dataclasses.field(repr=False)


def split_paragraphs(text: str, has_content: Callable[[str], object] = str.strip) -> Iterator[tuple[int, list[str]]]:
    """Yields the first line number and the lines of each run of lines in `text` for which `has_content` is true."""
    numbered_lines = enumerate(re.split(r"\r\n|\r|\n", text), start=1)
    for is_paragraph, run in itertools.groupby(numbered_lines, key=lambda item: bool(has_content(item[1]))):
        if is_paragraph:
            line_numbers, lines = zip(*run, strict=True)
            yield line_numbers[0], list(lines)


def parse_labels(cells: Iterable[str | None]) -> list[str | None]:
    """Returns `cells` with None for each of `MISSING_LABELS`."""
    return [None if cell in MISSING_LABELS else cell for cell in cells]
