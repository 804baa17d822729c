import types

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t5peek.checkpoints import read_tokenizer
from t5peek.engine.batching import TokenizedExample
from t5peek.studies.finetuning.config import FinetuneSettings
from t5peek.studies.finetuning.denoising import corrupt_spans, create_salient_span_sampler
from t5peek.studies.finetuning.sampling import create_text_to_text_sampler
from t5peek.tokenization.tokenizer import T5_SPECIAL_IDS

SENTINEL_IDS = range(9999, 9899, -1)
TOKENIZER = types.SimpleNamespace(sentinel_ids=SENTINEL_IDS, special_ids=T5_SPECIAL_IDS, start_ids=())


@settings(derandomize=True, deadline=None)
@given(st.integers(2, 511), st.integers(0, 99))
def test_span_corruption_target_fills_the_input_sentinels(length, seed):
    token_ids = list(range(2, length + 2))
    inputs, target = corrupt_spans(token_ids, TOKENIZER, np.random.default_rng(seed))
    spans = {}
    for token in target[:-1]:
        if token in SENTINEL_IDS:
            spans[token] = []
        else:
            spans[min(spans)].append(token)
    assert inputs[-1] == target[-1] == 1
    assert [original for token in inputs[:-1] for original in spans.get(token, [token])] == token_ids
    assert list(spans) == list(SENTINEL_IDS[: len(spans)])
    assert all(spans.values())
    masked_count = sum(map(len, spans.values()))
    assert masked_count == pytest.approx(0.15 * length, abs=0.75)
    assert len(spans) == pytest.approx(masked_count / 3, abs=0.7)


def test_each_epoch_has_every_example_once_regardless_of_input_order():
    examples = [TokenizedExample([token, 1], [1]) for token in range(2, 12)]
    sampler = create_text_to_text_sampler(examples, seed=0)
    tokens = [example.inputs[0] for step in range(5) for example in sampler.sample_batch(step, 4)]
    assert sorted(tokens[:10]) == sorted(tokens[10:]) == list(range(2, 12))
    assert tokens[:10] != tokens[10:]
    assert sampler.sample_batch(3, 4) == create_text_to_text_sampler(examples[::-1], seed=0).sample_batch(3, 4)


@pytest.mark.slow
def test_salient_span_masking_masks_one_entity_or_date_per_sentence(pipeline):
    tokenizer = read_tokenizer("hf://google-t5/t5-small/spiece.model")

    def sample_texts(span_format):
        options = FinetuneSettings.parse_values({"spacy": pipeline, "span_format": span_format})
        sampler = create_salient_span_sampler(["Barack Obama was born in 1961. It was warm."], tokenizer, options)
        return {tuple(map(tokenizer.decode, example)) for example in sampler.sample_batch(0, 20)}

    assert sample_texts("released") == {
        ("nem: _X_ was born in 1961.", "Barack Obama"),
        ("nem: Barack Obama was born in _X_.", "1961"),
    }
    assert sample_texts("sentinel") == {
        ("<extra_id_0> was born in 1961.", "<extra_id_0> Barack Obama"),
        ("Barack Obama was born in <extra_id_0>.", "<extra_id_0> 1961"),
    }
