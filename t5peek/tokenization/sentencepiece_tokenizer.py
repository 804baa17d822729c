"""The SentencePiece tokenizer of T5X and Mesh TensorFlow, with its sentinels."""

import functools
import hashlib
from collections.abc import Sequence
from typing import Any

import sentencepiece
from sentencepiece import sentencepiece_model_pb2

from t5peek.common.errors import UserError
from t5peek.tokenization.tokenizer import SENTENCEPIECE_FILE, SpecialIds, Tokenizer, find_sentinel_ids

SENTINEL_COUNT = 100


def parse_model_proto(serialized: bytes) -> Any:
    """Returns the `ModelProto` in `serialized`, the content of a `spiece.model` file."""
    proto = sentencepiece_model_pb2.ModelProto.FromString(serialized)  # type: ignore[attr-defined]
    if not proto.pieces:
        raise ValueError("the SentencePiece model has no pieces")
    return proto


class SentencePieceTokenizer(Tokenizer):
    """Gives the token ids that seqio's `SentencePieceVocabulary(..., extra_ids=100)` gives.

    Args:
        serialized: The content of a `spiece.model` file.
        source: The file's name, for messages.
        row_count: The rows of the model's embedding. No sentinels are appended if they do not fit in it.
    """

    def __init__(self, serialized: bytes, *, source: str, row_count: int | None = None) -> None:
        self.files = {SENTENCEPIECE_FILE: serialized}
        self.source = source
        self.digest = hashlib.sha256(serialized).hexdigest()
        self.start_ids = ()
        self.skipped_tokens = {}
        try:
            original = sentencepiece.SentencePieceProcessor(model_proto=serialized)
        except RuntimeError as error:
            raise UserError(f"{source} is not a SentencePiece model. Give the model's spiece.model file.") from error
        pad = original.pad_id()
        eos = original.eos_id()
        if min(pad, eos) < 0:
            raise UserError(f"{source} is not a T5 vocabulary: it must have a padding token and an end token.")
        self.special_ids = SpecialIds(pad=pad, eos=eos, decoder_start=0, eos_ids=(eos,))
        self.unknown_id: int = original.unk_id()

        proto = parse_model_proto(serialized)
        ids_by_piece = {piece.piece: index for index, piece in enumerate(proto.pieces) if "<extra_id_" in piece.piece}
        has_spare_rows = row_count is None or len(proto.pieces) + SENTINEL_COUNT <= row_count
        if has_spare_rows and "▁<extra_id_0>" not in ids_by_piece:
            ids_by_piece = {}
            for index in reversed(range(SENTINEL_COUNT)):
                piece = f"▁<extra_id_{index}>"  # a sentinel includes the space before it
                ids_by_piece[piece] = len(proto.pieces)
                proto.pieces.add(piece=piece, score=0.0, type=proto.SentencePiece.USER_DEFINED)
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
        self.sentinel_ids = find_sentinel_ids(ids_by_piece)

    def __len__(self) -> int:
        return self._processor.get_piece_size()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [[*token_ids, self.special_ids.eos] for token_ids in self._processor.encode(list(texts))]

    def encode_fragments(self, texts: Sequence[str], *, follows_space: bool = True) -> list[list[int]]:
        return (self._processor if follows_space else self._processor_without_space).encode(list(texts))

    def decode(self, token_ids: Sequence[int]) -> str:
        tokens = [token for token in self.special_ids.truncate_at_eos(token_ids) if not self.special_ids.is_eos(token)]
        return self._processor.decode(self._replace_unused_ids(tokens))

    def list_pieces(self) -> list[str]:
        return self._processor.id_to_piece(list(range(len(self))))

    def get_token_labels(self, token_ids: Sequence[int]) -> list[str]:
        pieces = self._processor.id_to_piece(self._replace_unused_ids(token_ids))
        return [piece.replace("▁", " ").strip() or "(space)" for piece in pieces]

    def _replace_unused_ids(self, token_ids: Sequence[int]) -> list[int]:
        """An embedding may have more rows than there are tokens."""
        token_count = len(self)
        return [token if token < token_count else self.unknown_id for token in token_ids]

    @functools.cached_property
    def _processor_without_space(self) -> sentencepiece.SentencePieceProcessor:
        proto = parse_model_proto(self.files[SENTENCEPIECE_FILE])
        proto.normalizer_spec.add_dummy_prefix = False
        return sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
