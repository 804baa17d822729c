"""The tokenizers of transformers, run by the `tokenizers` library."""

import functools
import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from t5peek.common.hashing import digest_json
from t5peek.tokenization.pipelines import BYTE_CLASS, BYTE_OFFSET, METASPACE, Pipeline, build_pipeline
from t5peek.tokenization.tokenizer import T5_SPECIAL_IDS, SpecialIds, Tokenizer, find_sentinel_ids

# What `clean_up_tokenization_spaces` removes the outer spaces of, in this order.
_SPACED_SUFFIXES = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class PipelineTokenizer(Tokenizer):
    """Gives the token ids that transformers' `AutoTokenizer` gives. `build_tokenizer` creates one.

    Args:
        pipeline: The definition.
        files: The files that it was built from.
        source: Their location, for messages.
    """

    def __init__(self, pipeline: Pipeline, files: Mapping[str, bytes], source: str) -> None:
        self.files = files
        self.source = source
        self.digest = digest_json({name: hashlib.sha256(files[name]).hexdigest() for name in sorted(files)})
        self._definition = json.dumps(pipeline.content)
        self._backend = _compile_pipeline(self._definition)
        self._pieces = {token_id: piece for piece, token_id in pipeline.ids_by_piece.items()}
        self._token_count = max(self._pieces) + 1

        text_ids = self._backend.encode("a", add_special_tokens=False).ids
        [all_ids] = self.encode(["a"])
        self.start_ids = all_ids[: all_ids.index(text_ids[0])]
        end_ids = all_ids[len(self.start_ids) + len(text_ids) :]
        eos = end_ids[-1] if end_ids else pipeline.get_named_id("eos_token")
        eos = T5_SPECIAL_IDS.eos if eos is None else eos
        pad = pipeline.get_named_id("pad_token") or 0
        self.special_ids = SpecialIds(pad=pad, eos=eos, decoder_start=pad, eos_ids=(eos,))
        unknown_id = pipeline.get_named_id("unk_token")
        self.unknown_id = None if unknown_id == eos else unknown_id  # GPT-2 has one token for both
        self.sentinel_ids = find_sentinel_ids(pipeline.ids_by_piece)
        added_tokens = pipeline.content["added_tokens"]
        self.skipped_tokens = {token["id"]: token["content"] for token in added_tokens if token["special"]}

        is_bpe = pipeline.content["model"].get("type") == "BPE" and pipeline.content["model"]["merges"]
        self._cleans_spaces = bool(pipeline.settings.get("clean_up_tokenization_spaces")) and not is_bpe
        self._prepends_space = self.encode_fragments(["a"]) == [text_ids]

    def __len__(self) -> int:
        return self._token_count

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [self._backend.encode(text).ids for text in texts]

    def encode_fragments(self, texts: Sequence[str], *, follows_space: bool = True) -> list[list[int]]:
        backend = self._backend if follows_space else self._backend_without_space
        prefix = " " if follows_space else ""
        return [backend.encode(prefix + text, add_special_tokens=False).ids for text in texts]

    def decode(self, token_ids: Sequence[int]) -> str:
        # The model's other end tokens may be ordinary tokens, which also occur in inputs.
        text_ids = itertools.takewhile(lambda token: token != self.special_ids.eos, map(int, token_ids))
        omitted_ids = self.skipped_tokens.keys() & {self.special_ids.pad, *self.special_ids.eos_ids, *self.start_ids}
        tokens = [token for token in text_ids if token in self._pieces and token not in omitted_ids]
        text = self._join_tokens(tokens)
        if self._prepends_space:  # encoding discarded the space before each of these
            for token in self.skipped_tokens.keys() & set(tokens) - {self.unknown_id}:
                text = re.sub(rf"(?<=\S)(?={re.escape(self.skipped_tokens[token])})", " ", text)
        return text

    def format_answer(self, text: str) -> str:
        for suffix in _SPACED_SUFFIXES if self._cleans_spaces else ():
            text = text.replace(suffix, suffix.strip())
        return text

    def list_pieces(self) -> list[str]:
        return [self._pieces.get(token, "") for token in range(len(self))]

    def get_token_labels(self, token_ids: Sequence[int]) -> list[str]:
        labels = []
        for token in map(int, token_ids):
            text = self._join_tokens([token]) if token in self._pieces else "<unk>"
            is_partial_character = "\ufffd" in text or not text
            labels.append((self._pieces[token].strip("▁") if is_partial_character else text.strip()) or "(space)")
        return labels

    def _join_tokens(self, token_ids: list[int]) -> str:
        return self._backend.decode(token_ids, skip_special_tokens=False)

    @functools.cached_property
    def _backend_without_space(self) -> Any:
        if not self._prepends_space:
            return self._backend
        content = json.loads(self._definition)
        steps = json.dumps(content.get("pre_tokenizer"))
        if '"Metaspace"' in steps:
            content["pre_tokenizer"] = METASPACE | {"prepend_scheme": "never"}
        else:
            content["pre_tokenizer"] = json.loads(steps.replace('_prefix_space": true', '_prefix_space": false'))
        return _compile_pipeline(json.dumps(content))


class ByteTokenizer(PipelineTokenizer):
    """ByT5's tokenizer: one token for each byte of UTF-8."""

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        # ByT5Tokenizer does not repeat an end token that the text ends with.
        return [ids[:-1] if ids[-2:-1] == ids[-1:] else ids for ids in super().encode(texts)]

    def format_answer(self, text: str) -> str:
        return super().format_answer(text.replace("\ufffd", ""))  # ByT5Tokenizer drops the bytes that are not UTF-8

    def _join_tokens(self, token_ids: list[int]) -> str:
        parts = [
            bytes([token - BYTE_OFFSET]) if 0 <= token - BYTE_OFFSET < 256 else self._pieces[token].encode()
            for token in token_ids
        ]
        return b"".join(parts).decode(errors="replace")


def build_tokenizer(
    files: Mapping[str, bytes], *, source: str, row_count: int | None = None, rebuilds: bool = True
) -> PipelineTokenizer:
    """Returns the tokenizer of `files`, which `source` names in messages. See `build_pipeline` for the arguments."""
    pipeline = build_pipeline(files, row_count=row_count, rebuilds=rebuilds)
    tokenizer_class = ByteTokenizer if pipeline.settings["tokenizer_class"] == BYTE_CLASS else PipelineTokenizer
    try:
        return tokenizer_class(pipeline, files, source)
    except BaseException as error:
        if type(error).__name__ == "PanicException":  # a Rust panic on a damaged file; the class cannot be imported
            raise ValueError(str(error)) from error
        raise


def _compile_pipeline(definition: str) -> Any:
    tokenizer: Any = tokenizers.Tokenizer.from_str(definition)
    # tokenizers 1.0 encodes only after compiling. transformers 5 requires an earlier release.
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
