"""What t5peek needs of a tokenizer. All special token ids come from here."""

import functools
import operator
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

SENTENCEPIECE_FILE = "spiece.model"
PIPELINE_FILE = "tokenizer.json"
TOKENIZER_CONFIG_FILE = "tokenizer_config.json"
SPECIAL_TOKENS_FILE = "special_tokens_map.json"
ADDED_TOKENS_FILE = "added_tokens.json"
BPE_VOCABULARY_FILE = "vocab.json"
BPE_MERGES_FILE = "merges.txt"
TOKENIZER_FILES = (
    SENTENCEPIECE_FILE,
    PIPELINE_FILE,
    TOKENIZER_CONFIG_FILE,
    SPECIAL_TOKENS_FILE,
    ADDED_TOKENS_FILE,
    BPE_VOCABULARY_FILE,
    BPE_MERGES_FILE,
)

_ATTACHED_WORD = re.compile(r"[.,;:!?%)\]}]+|['\u2019](s|m|d|re|ve|ll)|n['\u2019]t", re.IGNORECASE)


class SpecialIds(NamedTuple):
    """The ids that the engine needs, also for a model that has no tokenizer.

    Attributes:
        pad: Fills rows to a common length.
        eos: The end token that the tokenizer appends to inputs and targets.
        decoder_start: The decoder's first input.
        eos_ids: The end tokens at which decoding stops. Test for one with `is_eos`.
    """

    pad: int
    eos: int
    decoder_start: int
    eos_ids: tuple[int, ...]

    def is_eos(self, token_ids: Any) -> Any:
        """Returns whether `token_ids` is one of `eos_ids`. It is an int, or a NumPy or JAX array (elementwise)."""
        return functools.reduce(operator.or_, (token_ids == eos_id for eos_id in self.eos_ids))

    def truncate_at_eos(self, token_ids: Iterable[int]) -> list[int]:
        """Returns `token_ids` up to and including the first end token, or all of them if there is none."""
        tokens = [int(token) for token in token_ids]
        end = min((tokens.index(eos_id) for eos_id in self.eos_ids if eos_id in tokens), default=len(tokens))
        return tokens[: end + 1]

    def remove_eos(self, token_ids: Sequence[int]) -> list[int]:
        """Returns an encoded text's `token_ids` without the final `eos`. Some tokenizers append none."""
        return list(token_ids[:-1] if token_ids and token_ids[-1] == self.eos else token_ids)


T5_SPECIAL_IDS = SpecialIds(pad=0, eos=1, decoder_start=0, eos_ids=(1,))


class Tokenizer(Protocol):
    """Converts between text and token ids.

    Attributes:
        special_ids: The padding, end and decoder start ids.
        unknown_id: The id of characters outside the vocabulary, or None if the tokenizer has no such token.
        sentinel_ids: Entry `n` is the id of `<extra_id_n>`. It is empty if the tokenizer has no sentinels.
        start_ids: The tokens that `encode` puts before every text, such as CodeT5's `<s>`.
        skipped_tokens: The text, by id, of the special tokens that the tokenizer's library omits from an answer.
        files: The content of the tokenizer's files, by name. A saved model contains them.
        digest: The SHA-256 of `files`.
        source: The tokenizer's location, for messages.
    """

    special_ids: SpecialIds
    unknown_id: int | None
    sentinel_ids: range
    start_ids: Sequence[int]
    skipped_tokens: Mapping[int, str]
    files: Mapping[str, bytes]
    digest: str
    source: str

    def __len__(self) -> int:
        """Returns the number of tokens, with the sentinels."""

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns the ids of each of `texts`, with `start_ids` and the end token."""

    def encode_fragments(self, texts: Sequence[str], *, follows_space: bool = True) -> list[list[int]]:
        """Returns the ids that each of `texts` has inside a longer text, where it `follows_space` or does not."""

    def decode(self, token_ids: Sequence[int]) -> str:
        """Returns the text of `token_ids` before the first end token, without padding. Ids may exceed `len(self)`."""

    def list_pieces(self) -> list[str]:
        """Returns the text of every token, by id."""

    def get_token_labels(self, token_ids: Sequence[int]) -> list[str]:
        """Returns a non-empty label for each of `token_ids`, for tables and figures."""

    def format_answer(self, text: str) -> str:
        """Returns the decoded `text` after the clean-up that the tokenizer's library applies to an answer."""
        return text

    def encode_content(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns the ids of each of `texts`, without `start_ids` or the end token."""
        return [self.special_ids.remove_eos(token_ids)[len(self.start_ids) :] for token_ids in self.encode(texts)]

    def encode_words(self, words: Sequence[str], attached: Collection[int] = ()) -> list[list[int]]:
        """Tokenises a sentence that is already split into words.

        Args:
            words: The sentence.
            attached: The indices of words that follow no space. Closing punctuation and clitics never follow one.

        Returns:
            At least one id for each word, without `start_ids` or an end token.
        """
        spaced_ids = self.encode_fragments(words)
        unspaced_ids = self.encode_fragments(words, follows_space=False)
        substitute_id = self.special_ids.pad if self.unknown_id is None else self.unknown_id
        encoded = []
        for index, word in enumerate(words):
            if index in attached or (index > 0 and _ATTACHED_WORD.fullmatch(word)):
                token_ids = unspaced_ids[index]
            elif index == 0:
                token_ids = self.encode_content([word])[0]
            else:
                token_ids = spaced_ids[index]
            encoded.append(token_ids or [substitute_id])
        return encoded


def find_sentinel_ids(ids_by_piece: Mapping[str, int]) -> range:
    """Returns the ids of `<extra_id_0>`, `<extra_id_1>`, ... in `ids_by_piece`, as far as they are evenly spaced."""
    for piece_format in ("<extra_id_{}>", "▁<extra_id_{}>"):
        first_id = ids_by_piece.get(piece_format.format(0))
        if first_id is None:
            continue
        step = ids_by_piece.get(piece_format.format(1), first_id + 1) - first_id
        count = 1
        while ids_by_piece.get(piece_format.format(count)) == first_id + count * step:
            count += 1
        return range(first_id, first_id + count * step, step)
    return range(0)
