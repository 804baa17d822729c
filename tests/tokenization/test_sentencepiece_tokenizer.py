from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st

from t5peek.common.errors import UserError
from t5peek.data.seqio_tasks.quiet_import import seqio
from t5peek.tokenization.sentencepiece_tokenizer import SentencePieceTokenizer

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def path():
    return hf_hub_download("google-t5/t5-small", "spiece.model")


@pytest.fixture(scope="module")
def tokenizer(path):
    return SentencePieceTokenizer(Path(path).read_bytes(), source=path)


@pytest.fixture(scope="module")
def reference(path):
    return seqio.SentencePieceVocabulary(path, extra_ids=100)


def test_text_directly_after_sentinel_gains_no_space(tokenizer):
    assert tokenizer.encode(["<extra_id_0>.", "<extra_id_0> .", "in <extra_id_99>s", ""]) == [
        [32099, 5, 1],
        [32099, 3, 5, 1],
        [16, 32000, 7, 1],
        [1],
    ]


FRAGMENTS = st.sampled_from(["<extra_id_0>", "<extra_id_42>", "</s>", " ", ".", "\n", "Paris", "1972", "ﬁé", "東京"])


@settings(derandomize=True, deadline=None)
@given(st.lists(FRAGMENTS | st.text(max_size=3), max_size=8).map("".join))
def test_encoding_matches_seqio(tokenizer, reference, text):
    assert tokenizer.encode([text]) == [[*reference.encode(text), 1]]
    assert tokenizer.encode([text]) == [[*reference.encode_tf(text).numpy().tolist(), 1]]


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 5) | st.integers(0, 32127) | st.integers(31990, 32127), max_size=8))
def test_decoding_matches_seqio(tokenizer, reference, ids):
    assert tokenizer.decode(ids) == reference.decode(ids)


def test_sentinels_are_added_once(tokenizer, reference):
    assert len(tokenizer) == len(SentencePieceTokenizer(reference.sp_model, source="with sentinels")) == 32100


@pytest.mark.parametrize("content", [b"", b'{"model": "tokenizer.json"}'])
def test_other_file_format_is_rejected(content):
    with pytest.raises(UserError, match=r"wrong\.model is not a"):
        SentencePieceTokenizer(content, source="wrong.model")
