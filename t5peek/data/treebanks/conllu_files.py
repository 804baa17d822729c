"""Reads CoNLL-U, the format of Universal Dependencies."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from etils import epath

from t5peek.common.errors import UserError
from t5peek.data.treebanks.sentences import Sentence, parse_labels, split_paragraphs

_COLUMN_BY_PROPERTY = {"pos": "upos", "fine_pos": "xpos", "dependency": "deprel"}


def read_conllu(text: str, path: epath.Path, requested_properties: Collection[str]) -> Iterator[Sentence]:
    """Yields sentences with the properties `pos`, `fine_pos` and `dependency`.

    Args:
        text: The file's content.
        path: Names the file in origins and messages.
        requested_properties: Any other property among these is read as a key of the FEATS or MISC column.
    """
    import conllu

    for line_number, lines in split_paragraphs(text):
        origin = f"{path}, line {line_number}"
        try:
            tokens = conllu.parse_token_and_metadata("\n".join(lines))
            words = [token for token in tokens if isinstance(token["id"], int)]
            attached = tuple(_find_attached_indices(tokens))
            labels = {name: [word[column] for word in words] for name, column in _COLUMN_BY_PROPERTY.items()}
            features = [_merge_features(word) for word in words]
        except (conllu.exceptions.ParseException, KeyError) as error:
            raise UserError(f"{origin}: this sentence is not CoNLL-U. Give ten tab-separated columns.") from error
        for name in requested_properties:
            labels.setdefault(name, [word_features.get(name) for word_features in features])
        if words:
            labels = {name: parse_labels(cells) for name, cells in labels.items()}
            yield Sentence([word["form"] for word in words], labels, origin, attached)


def _merge_features(word: Any) -> dict[str, str]:
    features = (word["feats"] or {}) | (word["misc"] or {})
    return {key.lower(): value for key, value in features.items()}


def _find_attached_indices(tokens: Sequence[Any]) -> Iterator[int]:
    """Ids count from 1, so a word's id is the next word's index. "wan na" is rejoined, and "de le" ("du") is not."""
    forms = {token["id"]: token["form"] for token in tokens}
    for token in tokens:
        has_space_after = (token["misc"] or {}).get("SpaceAfter") != "No"
        match token["id"]:
            case int(word_id) if not has_space_after:
                yield word_id
            case (first_id, "-", last_id):
                if "".join(forms[word_id] for word_id in range(first_id, last_id + 1)) == token["form"]:
                    yield from range(first_id, last_id)
                if not has_space_after:
                    yield last_id
