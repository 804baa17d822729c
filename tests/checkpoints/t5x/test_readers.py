"""Tests of the T5X and Mesh TensorFlow readers."""

import dataclasses
import json

import jax.numpy as jnp
import numpy as np
import pytest

from t5peek.checkpoints import open_checkpoint
from t5peek.common.errors import UserError
from tests.checkpoints import writers
from tests.checkpoints.formats import FORMAT_WRITERS, V1_0, V1_1, assert_weights_equal, load_weights

PARAMETERS = writers.make_random_parameters(V1_1)
GIN_FILES = {"mesh_tensorflow": "operative_config.gin", "t5x": "config.gin"}


@pytest.mark.parametrize(
    "name", ["t5x_v1_0", "t5x_v1_1", "t5x_scan", "t5x_orbax", "t5x_orbax_ocdbt", "mtf_v1_0", "mtf_v1_1"]
)
def test_checkpoints_written_by_the_original_libraries(name, shared):
    directory = shared / "checkpoints" / name
    expected = json.loads((directory / "expected.json").read_text())
    checkpoint = open_checkpoint(directory)
    config = checkpoint.config
    assert checkpoint.source.endswith(str(expected["step"]))
    assert config.tied_output == config.scaled_output == expected["tied_logits"]
    activations = [config.activation, "linear"] if config.gated else [config.activation]
    assert activations == expected["mlp_activations"]
    loaded = {key: np.asarray(value) for key, value in load_weights(directory).items()}
    tensors = writers.convert_to_t5x(config, loaded, stacked=name == "t5x_scan")
    assert {key: list(value.shape) for key, value in tensors.items()} == expected["t5x_parameter_shapes"]


@pytest.mark.parametrize(
    ("name", "older", "unfinished"),
    [
        ("mesh_tensorflow", ["model.ckpt-9", "model.ckpt-9.index"], ["model.ckpt-11.data-00000-of-00001"]),
        ("t5x", ["checkpoint_9", "checkpoint_9/checkpoint"], ["checkpoint_11/x", "checkpoint_12.tmp-1/checkpoint"]),
        ("orbax", ["checkpoint_9", "checkpoint_9/state"], ["checkpoint_11.orbax-checkpoint-tmp-1/state/_METADATA"]),
    ],
)
def test_latest_finished_step_is_opened(name, older, unfinished, tmp_path):
    for step in (9, 10):
        FORMAT_WRITERS[name](tmp_path, V1_1, PARAMETERS, step)
    for file in unfinished:
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).touch()
    latest = open_checkpoint(tmp_path)
    assert latest.source == str(tmp_path / older[0].replace("9", "10"))
    for path in older:
        checkpoint = open_checkpoint(tmp_path / path)
        assert checkpoint.source == str(tmp_path / older[0]) and checkpoint.identity != latest.identity


@pytest.mark.parametrize("name", ["mesh_tensorflow", "t5x", "t5x_version_2", "safetensors", "flax"])
def test_weights_stored_in_bfloat16(name, tmp_path):
    rounded = {key: value.astype(jnp.bfloat16) for key, value in PARAMETERS.items()}
    FORMAT_WRITERS[name](tmp_path, V1_1, rounded)
    assert_weights_equal(load_weights(tmp_path), {key: value.astype(np.float32) for key, value in rounded.items()})


def test_stacked_layers_have_separate_position_bias_tables(tmp_path):
    config = dataclasses.replace(V1_1, shared_position_bias=False)
    parameters = writers.make_random_parameters(config)
    writers.write_t5x(tmp_path, config, parameters, stacked=True)
    assert open_checkpoint(tmp_path).config == config
    assert_weights_equal(load_weights(tmp_path), parameters)


def test_missing_chunk_is_not_read_as_zeros(tmp_path):
    writers.write_t5x(tmp_path, V1_1, PARAMETERS)
    (tmp_path / "checkpoint_10/target.token_embedder.embedding/1.0").unlink()
    with pytest.raises(UserError, match="token_embedder/embedding"):
        load_weights(tmp_path)


@pytest.mark.parametrize("name", GIN_FILES)
def test_nonstandard_architecture_requires_gin_file(name, tmp_path):
    nonstandard = dataclasses.replace(V1_0, gated=True, activation="silu")
    for index, config in enumerate([V1_0, V1_1, nonstandard]):
        directory = FORMAT_WRITERS[name](tmp_path / str(index), config, writers.make_random_parameters(config))
        assert open_checkpoint(directory).config == config
        (directory / GIN_FILES[name]).unlink()
        if config is not nonstandard:
            assert open_checkpoint(directory).config == config
    with pytest.raises(UserError, match="no gin file"):
        open_checkpoint(directory)


@pytest.mark.parametrize(
    ("name", "line", "message"),
    [
        ("mesh_tensorflow", "decoder/SelfAttention.shared_kv = True", "shared_kv = True is not supported"),
        ("mesh_tensorflow", "unit_scaling_convention.value = True", "unit_scaling_convention"),
        ("mesh_tensorflow", "decoder/SelfAttention.num_heads = 2", "differs between scopes"),
        (
            "mesh_tensorflow",
            "LayerStack.sublayers_per_layer = \\\n  [@sublayer_call_layer,\n   @sublayer_residual, @sublayer_rms_norm]",
            "sublayers_per_layer",
        ),
        ("t5x", "network.T5Config.mlp_activations = ('gelu', 'sigmoid')", "activation"),
        ("t5x", "network.T5Config.num_heads = __import__('os').getpid()", "for num_heads"),
        ("t5x", "network.T5Config.num_heads = %A\nA = %B\nB = %A", "for num_heads"),
        ("t5x", "network.T5Config.num_decoder_layers = 2", "missing: decoder/1/"),
    ],
)
def test_unsupported_settings_are_named(name, line, message, tmp_path):
    FORMAT_WRITERS[name](tmp_path, V1_1, PARAMETERS)
    with (tmp_path / GIN_FILES[name]).open("a") as file:
        print(line, file=file)
    with pytest.raises(UserError, match=message):
        open_checkpoint(tmp_path)


def test_gin_block_syntax_is_read(tmp_path):
    config = dataclasses.replace(V1_1, activation="silu")  # cannot be inferred from the tensors
    writers.write_t5x(tmp_path, config, PARAMETERS)
    (tmp_path / "config.gin").write_text(
        "HEADS = 4\nnetwork.Transformer.config = @network.T5Config()\n"
        "network.T5Config:  # the architecture\n  num_heads = %HEADS\n\n# emb_dim = 1\n  emb_dim = 12  # d_model\n"
        "  mlp_activations = ('swish',\n      'linear')\n  logits_via_embedding = False\n"
        "utils.SaveCheckpointConfig:\n  num_heads = 99"
    )
    assert open_checkpoint(tmp_path).config == config
