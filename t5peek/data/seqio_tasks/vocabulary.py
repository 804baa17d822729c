"""Converts a model's tokenizer to a seqio vocabulary, and compares it with a Task's."""

import sentencepiece

from t5peek.data.seqio_tasks.quiet_import import seqio, tf
from t5peek.tokenization.pipeline_tokenizer import ByteTokenizer
from t5peek.tokenization.sentencepiece_tokenizer import SentencePieceTokenizer
from t5peek.tokenization.sentinels import SENTINEL_PREFIX
from t5peek.tokenization.tokenizer import SENTENCEPIECE_FILE, Tokenizer


def to_seqio_vocabulary(tokenizer: SentencePieceTokenizer) -> seqio.SentencePieceVocabulary:
    """Returns a seqio vocabulary that gives the same ids as `tokenizer`."""
    serialized = tokenizer.files[SENTENCEPIECE_FILE]
    path = f"ram://t5peek/{tokenizer.digest}.model"  # seqio requires a file; this one is in TensorFlow's memory
    if not tf.io.gfile.exists(path):
        with tf.io.gfile.GFile(path, "wb") as file:
            file.write(serialized)
    stored_piece_count = sentencepiece.SentencePieceProcessor(model_proto=serialized).get_piece_size()
    return seqio.SentencePieceVocabulary(path, extra_ids=len(tokenizer) - stored_piece_count)


def is_compatible_vocabulary(vocabulary: seqio.Vocabulary, tokenizer: Tokenizer) -> bool:
    """Returns whether each id of `vocabulary` is the same piece in `tokenizer`, which may have further tokens."""
    if isinstance(vocabulary, seqio.ByteVocabulary):
        return isinstance(tokenizer, ByteTokenizer)
    if not isinstance(vocabulary, seqio.SentencePieceVocabulary):
        return False

    def normalize_pieces(pieces: list[str]) -> list[str]:  # only seqio's sentinels include a space
        return [piece.replace(f"▁{SENTINEL_PREFIX}", SENTINEL_PREFIX) for piece in pieces]

    task_pieces = vocabulary.tokenizer.id_to_piece(list(range(vocabulary.vocab_size)))
    return normalize_pieces(task_pieces) == normalize_pieces(tokenizer.list_pieces()[: len(task_pieces)])
