import io

import pytest
import sentencepiece

from t5peek.data import load_questions
from t5peek.tokenization.sentencepiece_tokenizer import SentencePieceTokenizer


def train_tokenizer(piece_count):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text for example in load_questions() for text in (example.question, *example.answers)),
        model_writer=model,
        vocab_size=piece_count,
        character_coverage=1.0,
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        minloglevel=2,
    )
    return SentencePieceTokenizer(model.getvalue(), source="spiece.model")


@pytest.fixture(scope="session")
def tokenizer():
    return train_tokenizer(400)


@pytest.fixture(scope="session")
def other_tokenizer():
    return train_tokenizer(300)
