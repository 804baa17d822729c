"""The digests of inputs that run identities store. Changing one changes the stored format."""

import dataclasses
from collections.abc import Mapping, Sequence

import pandas as pd

from t5peek.checkpoints import Checkpoint
from t5peek.common.hashing import digest_json
from t5peek.data import Relation, Treebank
from t5peek.runs import format_1


@dataclasses.dataclass(frozen=True)
class Digest:
    """An input's digest in every format.

    Attributes:
        current: The digest that new runs store.
        format_1: The digest that format 1 stored for the same input.
    """

    current: str
    format_1: str

    def matches(self, stored_value: object) -> bool:
        """Returns whether `stored_value` is this digest in any format."""
        return stored_value in (self.current, self.format_1)


def digest_checkpoint(checkpoint: Checkpoint) -> Digest:
    """Returns the digest of the architecture and weights of `checkpoint`."""
    return Digest(checkpoint.identity, format_1.digest_checkpoint(checkpoint))


def digest_texts(texts: Sequence[str]) -> Digest:
    """Returns the digest of `texts`, in order."""
    return Digest(digest_json(list(texts)), format_1.digest_lines(texts))


def digest_relations(relations: Sequence[Relation]) -> Digest:
    """Returns the digest of the names, patterns, facts and candidate objects of `relations`."""
    content = [
        [relation.name, relation.patterns, relation.facts, relation.anti_patterns, relation.objects]
        for relation in relations
    ]
    return Digest(digest_json(content), format_1.digest_relations(relations))


def digest_treebanks(treebanks: Sequence[Treebank]) -> Digest:
    """Returns the digest of the words and labels of `treebanks`."""
    content = []
    for treebank in treebanks:
        sentences = [[sentence.words, sentence.labels, sorted(sentence.attached)] for sentence in treebank.sentences]
        content.append([treebank.properties, sentences])
    return Digest(digest_json(content), format_1.digest_treebanks(treebanks))


def digest_predictions(predictions: pd.DataFrame) -> Digest:
    """Returns the digest of the cells of `predictions`."""
    return Digest(digest_json(predictions.to_numpy().tolist()), format_1.digest_predictions(predictions))


def digest_maps(scores_by_name: Mapping[str, list[float]]) -> Digest:
    """Returns the digest of importance maps. `scores_by_name` has each map's scores in the model's order of heads."""
    return Digest(digest_json(list(scores_by_name.items())), format_1.digest_maps(scores_by_name))
