"""Reads constituency trees in the Penn Treebank's bracketed format."""

from collections.abc import Iterator
from typing import Any

from etils import epath

from t5peek.common.errors import UserError
from t5peek.data.treebanks.sentences import Sentence

_ESCAPED_BRACKETS = {"-LRB-": "(", "-RRB-": ")", "-LSB-": "[", "-RSB-": "]", "-LCB-": "{", "-RCB-": "}"}


def read_trees(text: str, path: epath.Path) -> Iterator[Sentence]:
    """Yields the sentences in `text`, the content of `path`, with the properties `phrase_start` and `phrase_end`."""
    from nltk import Tree  # takes a second

    try:
        trees = Tree.fromstring(f"(FILE {text})")
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}: its brackets do not pair up, or nest too deeply. Correct the trees.") from error
    for tree_number, tree in enumerate(trees, start=1):
        if isinstance(tree, str):
            raise UserError(f"{path}: {tree!r:.60} is outside every tree. Remove it.")
        words: list[str] = []
        spans = list(_collect_constituents(tree, words))
        phrases = [span for span in spans if 1 < len(span) < len(words)]
        labels = {"phrase_start": ["no"] * len(words), "phrase_end": ["no"] * len(words)}
        for phrase in phrases:
            labels["phrase_start"][phrase[0]] = "yes"
            labels["phrase_end"][phrase[-1]] = "yes"
        if words:
            yield Sentence(words, labels, f"{path}, tree {tree_number}")


def _collect_constituents(tree: Any, words: list[str]) -> Iterator[range]:
    """Appends the words of `tree`, except traces, to `words`, and yields the word indices of each constituent."""
    start = len(words)
    for child in tree:
        if not isinstance(child, str):
            yield from _collect_constituents(child, words)
        elif tree.label() != "-NONE-":
            words.append(_ESCAPED_BRACKETS.get(child, child))
    yield range(start, len(words))
