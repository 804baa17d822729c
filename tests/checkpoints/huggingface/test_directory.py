import dataclasses
import json

import numpy as np
import pytest

from t5peek.checkpoints import open_checkpoint
from t5peek.common.errors import UserError
from t5peek.common.input_warnings import InputWarning
from t5peek.engine.loading import plan_model
from t5peek.tokenization.tokenizer import SpecialIds
from tests.checkpoints import writers
from tests.checkpoints.formats import V1_0, load_weights
from tests.tokenization.tokenizer_files import write_bytes, write_json

PARAMETERS = writers.make_random_parameters(V1_0)


def test_trainer_directory_opens_its_final_model_or_else_its_latest_finished_step(tmp_path):
    for step in (9, 10, 11):
        writers.write_hugging_face(tmp_path / f"checkpoint-{step}", V1_0, PARAMETERS)
    write_bytes(tmp_path)
    assert open_checkpoint(tmp_path).source.endswith("checkpoint-11")
    for step in (9, 10):
        write_json(tmp_path / f"checkpoint-{step}/trainer_state.json", {})
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.source.endswith("checkpoint-10")
    assert checkpoint.vocabulary_path == str(tmp_path / "tokenizer_config.json")
    writers.write_hugging_face(tmp_path, V1_0, PARAMETERS)
    assert open_checkpoint(tmp_path).source == str(tmp_path)


@pytest.mark.parametrize("location", ["base", "adapter", "output/checkpoint-5"])
def test_adapter_is_merged_and_changes_the_identity(location, tmp_path):
    base = open_checkpoint(writers.write_hugging_face(tmp_path / "base", V1_0, PARAMETERS))
    write_bytes(tmp_path / "base")
    expected = writers.write_lora_adapter(tmp_path / location, PARAMETERS, base_model_name_or_path="base")
    checkpoint = open_checkpoint(tmp_path / location.partition("/")[0])
    np.testing.assert_allclose(load_weights(checkpoint.source)[writers.ADAPTED_WEIGHT], expected, atol=1e-5)
    assert checkpoint.vocabulary_path == str(tmp_path / "base/tokenizer_config.json")
    identity = checkpoint.identity
    writers.write_lora_adapter(tmp_path / location, PARAMETERS, base_model_name_or_path="base", lora_alpha=1)
    assert len({base.identity, identity, open_checkpoint(checkpoint.source).identity}) == 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "PREFIX_TUNING"}, "adapter type PREFIX_TUNING"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ({"layer_replication": [[0, 1]]}, "layer_replication"),
        ({"base_model_name_or_path": "/absent/model"}, "/absent/model, the base model"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "wider"}, "does not fit its base model"),
    ],
)
def test_unsupported_adapter_is_rejected(settings, message, tmp_path):
    config = dataclasses.replace(V1_0, d_ff=2 * V1_0.d_ff)
    writers.write_hugging_face(tmp_path / "wider", config, writers.make_random_parameters(config))
    writers.write_lora_adapter(tmp_path / "adapter", PARAMETERS, **settings)
    with pytest.raises(UserError, match=message):
        open_checkpoint(tmp_path / "adapter")


def test_generation_config_overrides_the_special_ids_of_the_config(tmp_path):
    default_identity = open_checkpoint(writers.write_hugging_face(tmp_path, V1_0, PARAMETERS)).identity
    writers.write_hugging_face_config(tmp_path, V1_0, eos_token_id=2, decoder_start_token_id=3)
    write_json(tmp_path / "generation_config.json", {"eos_token_id": [4, 5], "pad_token_id": 6})
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.special_ids == SpecialIds(pad=6, eos=4, decoder_start=3, eos_ids=(4, 5))
    assert checkpoint.identity != default_identity


def test_decoding_options_in_a_legacy_config_are_reported_and_kept(tmp_path):
    writers.write_hugging_face(tmp_path, V1_0, PARAMETERS)
    writers.write_hugging_face_config(tmp_path, V1_0, num_beams=4, max_length=50, bad_words_ids=[[3]])
    with pytest.warns(InputWarning, match=r"num_beams=4, bad_words_ids=\[\[3\]\]\."):
        plan = plan_model(tmp_path)
    assert json.loads(plan.generation_config) == {"num_beams": 4, "max_length": 50, "bad_words_ids": [[3]]}
