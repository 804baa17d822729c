import dataclasses
import json
import random

import numpy as np
import pytest

from t5peek.checkpoints import read_tokenizer
from t5peek.common.errors import UserError
from t5peek.studies.causal_tracing.subjects import find_subject_tokens
from t5peek.tokenization.sentinels import decode_answer, list_stop_ids, replace_mask_token
from t5peek.tokenization.tokenizer import SpecialIds
from tests import tiny
from tests.tokenization.tokenizer_files import write_byte_level_bpe, write_bytes, write_json, write_sentencepiece


@pytest.fixture(params=[write_sentencepiece, write_bytes, write_byte_level_bpe])
def tokenizer(request, tmp_path):
    request.param(tmp_path)
    return read_tokenizer(tmp_path, "transformers")


def test_words_concatenate_to_their_sentence(tokenizer):
    word_ids = tokenizer.encode_words(["Lima", "is", "in", "Peru", "?"])
    assert tokenizer.decode([token for ids in word_ids for token in ids]) == "Lima is in Peru?"


def test_every_token_has_a_label(tokenizer):
    assert all(label.strip() for label in tokenizer.get_token_labels(range(len(tokenizer) + 1)))


def test_answer_keeps_sentinels_only_where_they_separate_spans(tokenizer):
    [token_ids] = tokenizer.encode(["<extra_id_0> Lima <extra_id_1> Peru"])
    assert decode_answer(tokenizer, token_ids, ()).split() == ["Lima", "Peru"]
    expected = ["<extra_id_0>", "Lima", "<extra_id_1>", "Peru"]
    assert decode_answer(tokenizer, token_ids, tokenizer.sentinel_ids[:2]).split() == expected
    assert decode_answer(tokenizer, token_ids, (), [" ".join(expected)]).split() == expected


def test_last_sentinel_has_no_successor(tokenizer):
    eos = tokenizer.special_ids.eos
    assert list_stop_ids(tokenizer, tokenizer.sentinel_ids[0]) == [tokenizer.sentinel_ids[1], eos]
    assert list_stop_ids(tokenizer, tokenizer.sentinel_ids[-1]) == [eos]


def test_byte_tokenizer_gives_utf8_and_locates_whole_characters(tmp_path):
    write_bytes(tmp_path)
    tokenizer = read_tokenizer(tmp_path, "transformers")
    generator = random.Random(0)
    texts = ["".join(generator.choices("a é\n東🙂\0", k=generator.randrange(9))) for _ in range(100)]
    for text, token_ids in zip(texts, tokenizer.encode(texts), strict=True):
        assert token_ids == [byte + 3 for byte in text.encode()] + [1]
        assert tokenizer.decode(token_ids) == text
    assert find_subject_tokens(tokenizer.encode(["Is Éloé here"])[0], "Éloé", "Is Éloé here", tokenizer) == range(3, 9)


def test_libraries_differ_in_the_space_after_a_sentinel(tmp_path):
    write_sentencepiece(tmp_path)
    for tokenization, expected in (("seqio", ["▁<extra_id_0>", "?"]), ("transformers", ["<extra_id_0>", "▁", "?"])):
        tokenizer = read_tokenizer(tmp_path, tokenization)
        assert [tokenizer.list_pieces()[token] for token in tokenizer.encode_content(["<extra_id_0>?"])[0]] == expected


@pytest.mark.parametrize("tokenization", ["seqio", "transformers"])
def test_sentinels_without_embedding_rows_are_omitted(tokenization, tmp_path):
    write_sentencepiece(tmp_path)
    tokenizer = read_tokenizer(tmp_path, tokenization, dataclasses.replace(tiny.CONFIG, vocab_size=160))
    assert not tokenizer.sentinel_ids and len(tokenizer) <= 160
    assert replace_mask_token("in [MASK]", tokenizer) == "in [MASK]"


def test_added_token_changes_the_digest(tmp_path):
    write_sentencepiece(tmp_path)
    original = read_tokenizer(tmp_path, "transformers")
    write_json(tmp_path / "added_tokens.json", {"<hl>": 256})
    extended = read_tokenizer(tmp_path, "transformers")
    assert extended.encode(["<hl>"]) == [[256, 1]] and extended.digest != original.digest


DAMAGED_PIPELINE = {
    "model": {"vocab": [["<unk>", 0.0], ["a", 0.0]], "unk_id": 0},
    "normalizer": {"type": "Precompiled", "precompiled_charsmap": "AA=="},
}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer_config.json", '{"tokenizer_class": "CustomTokenizer"}', "class CustomTokenizer is not supported"),
        ("tokenizer_config.json", '{"extra_ids": 1000000000}', "extra_ids"),
        ("tokenizer_config.json", '{"split_special_tokens": true}', "split_special_tokens"),
        ("tokenizer.json", '{"model": {"voc', "damaged"),
        ("tokenizer.json", json.dumps(DAMAGED_PIPELINE), "damaged"),
        ("spiece.model", "", "damaged"),
    ],
)
def test_invalid_file_is_rejected(name, content, message, tmp_path):
    write_sentencepiece(tmp_path)
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        read_tokenizer(tmp_path, "transformers")


def test_any_end_token_ends_a_row():
    special_ids = SpecialIds(pad=0, eos=1, decoder_start=0, eos_ids=(1, 7))
    assert special_ids.truncate_at_eos([4, 7, 1]) == [4, 7]
    assert special_ids.is_eos(np.array([0, 1, 7])).tolist() == [False, True, True]
