import dataclasses

import numpy as np
import pytest
import safetensors.numpy

from t5peek.checkpoints import open_checkpoint
from t5peek.common.errors import UserError
from tests.checkpoints import writers
from tests.checkpoints.formats import FORMAT_WRITERS, V1_0, V1_1, assert_weights_equal, load_weights


def write_checkpoint(directory, config, edit_tensors=lambda tensors: tensors, **settings):
    parameters = writers.make_random_parameters(config)
    writers.write_hugging_face_config(directory, config, **settings)
    safetensors.numpy.save_file(
        edit_tensors(writers.convert_to_hugging_face(config, parameters)), directory / "model.safetensors"
    )
    return parameters


def test_legacy_file_with_omitted_settings_tied_copies_and_unused_bias(tmp_path):
    config = dataclasses.replace(V1_0, decoder_layers=V1_0.encoder_layers)

    def edit_tensors(tensors):
        copies = ["encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight"]
        unused = {"decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight": np.ones((32, 4))}
        return tensors | dict.fromkeys(copies, tensors["shared.weight"]) | unused

    omitted = dict.fromkeys(["tie_word_embeddings", "feed_forward_proj", "num_decoder_layers"])
    parameters = write_checkpoint(tmp_path, config, edit_tensors, **omitted)
    assert open_checkpoint(tmp_path).config == config
    assert_weights_equal(load_weights(tmp_path), parameters)


def test_embedding_may_be_stored_under_a_stack(tmp_path):
    def edit_tensors(tensors):
        return {name.replace("shared", "decoder.embed_tokens"): value for name, value in tensors.items()}

    parameters = write_checkpoint(tmp_path, V1_1, edit_tensors)
    assert_weights_equal(load_weights(tmp_path), parameters)


@pytest.mark.parametrize(("module", "name"), [("decoder.embed_tokens", "decoder_embedding"), ("lm_head", "output")])
def test_matrix_that_differs_only_in_its_last_value_is_not_tied(module, name, tmp_path, monkeypatch):
    def add_copy(tensors):
        copy = tensors["shared.weight"].copy()
        copy[-1, -1] += 1
        return tensors | {f"{module}.weight": copy}

    monkeypatch.setattr("t5peek.checkpoints.huggingface.reader._COMPARED_ELEMENTS", 7 * V1_0.d_model)
    write_checkpoint(tmp_path, V1_0, add_copy)
    weights = load_weights(tmp_path)
    assert np.abs(weights[name] - weights["embedding"]).sum() == pytest.approx(1)


def test_model_without_its_untied_output_matrix_is_rejected(tmp_path):
    write_checkpoint(tmp_path, V1_0, tie_word_embeddings=False, architectures=["T5Model"])
    with pytest.raises(UserError, match="without its lm_head"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("config", [V1_0, V1_1])
def test_tying_is_inferred_from_weights_for_transformers_5(config, tmp_path):
    write_checkpoint(tmp_path, config, tie_word_embeddings=True, scale_decoder_outputs=config.scaled_output)
    assert open_checkpoint(tmp_path).config == config


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "bert"}, "'bert', not a T5"),
        ({"model_type": "longt5"}, "'longt5', not a T5"),
        ({"model_type": "t5gemma", "architectures": ["T5GemmaForConditionalGeneration"]}, "T5Gemma"),
        ({"architectures": ["MT5EncoderModel"]}, "encoder-only"),
        ({"architectures": ["T5ForSequenceClassification"]}, "T5ForSequenceClassification"),
        ({"quantization_config": {"quant_method": "gptq"}}, "gptq.*quantised"),
        ({"dense_act_fn": "prelu"}, "activation 'prelu'"),
        ({"num_heads": "4"}, "num_heads is '4'"),
        ({"relative_attention_max_distance": 10**12}, "at most 1,000,000"),
        ({"eos_token_id": [1, 10**6]}, "eos_token_id"),
        ({"decoder_start_token_id": [0, 2]}, "decoder_start_token_id"),
        ({"pruned_heads": {"0": [1]}}, "pruned_heads"),
    ],
)
def test_unsupported_settings_are_rejected(settings, message, tmp_path):
    write_checkpoint(tmp_path, V1_0, **settings)
    with pytest.raises(UserError, match=message):
        open_checkpoint(tmp_path)


def test_integer_weights_are_rejected(tmp_path):
    write_checkpoint(
        tmp_path, V1_0, lambda tensors: tensors | {"shared.weight": tensors["shared.weight"].astype(np.int8)}
    )
    with pytest.raises(UserError, match=r"shared\.weight .* stored as I8"):
        open_checkpoint(tmp_path)


def test_explicit_weights_file_takes_precedence_over_preferred_format(tmp_path):
    preferred = write_checkpoint(tmp_path, V1_0)
    other = writers.make_random_parameters(V1_0, seed=1)
    FORMAT_WRITERS["flax"](tmp_path, V1_0, other)
    assert_weights_equal(load_weights(tmp_path), preferred)
    assert_weights_equal(load_weights(open_checkpoint(tmp_path / "flax_model.msgpack").source), other)


def test_missing_weights_and_shards_are_named(tmp_path):
    writers.write_hugging_face_config(tmp_path, V1_0)
    with pytest.raises(UserError, match="no weights"):
        open_checkpoint(tmp_path)
    FORMAT_WRITERS["safetensors_shards"](tmp_path, V1_0, writers.make_random_parameters(V1_0))
    (tmp_path / "1-model.safetensors").unlink()
    with pytest.raises(UserError, match=r"1-model\.safetensors"):
        open_checkpoint(tmp_path)
