"""Two tiny configurations, a writer for every format, and helpers that read and compare weights."""

import functools

import jax
import numpy as np
import pytest
import safetensors.numpy

from t5peek.checkpoints import open_checkpoint, read_parameters
from t5peek.nn.config import T5Config
from t5peek.nn.parameters import get_parameter_shapes
from tests.checkpoints import writers

# The attention kernels are square, so that only their values reveal a missed transpose.
SIZES = dict(vocab_size=20, d_model=12, d_kv=3, d_ff=70, num_heads=4, encoder_layers=2, decoder_layers=1)  # noqa: C408
V1_0 = T5Config(**SIZES)
V1_1 = T5Config(**SIZES, activation="gelu", gated=True, tied_output=False, scaled_output=False)


def _make_hugging_face_writer(name, save, sharded=False):
    def write(directory, config, parameters):
        if "pytorch" in name:
            pytest.importorskip("torch")
        writers.write_hugging_face_config(directory, config)
        tensors = writers.convert_to_hugging_face(config, parameters)
        if sharded:
            writers.write_shards(directory, name, tensors, save)
        else:
            save(tensors, directory / name)
        return directory

    return write


FORMAT_WRITERS = {
    "safetensors": writers.write_hugging_face,
    "safetensors_shards": _make_hugging_face_writer("model.safetensors", safetensors.numpy.save_file, sharded=True),
    "flax": _make_hugging_face_writer("flax_model.msgpack", writers.save_flax),
    "torch_zip": _make_hugging_face_writer("pytorch_model.bin", functools.partial(writers.save_torch, zipped=True)),
    "torch_legacy": _make_hugging_face_writer("pytorch_model.bin", functools.partial(writers.save_torch, zipped=False)),
    "torch_shards": _make_hugging_face_writer(
        "pytorch_model.bin", functools.partial(writers.save_torch, zipped=True), sharded=True
    ),
    "mesh_tensorflow": writers.write_mesh_tensorflow,
    "t5x": writers.write_t5x,
    "t5x_version_2": functools.partial(writers.write_t5x, version=2),
    "t5x_stacked": functools.partial(writers.write_t5x, stacked=True),
    "orbax": functools.partial(writers.write_orbax, ocdbt=False),
    "orbax_ocdbt": functools.partial(writers.write_orbax, ocdbt=True),
}


def load_weights(source, dtype=np.float32):
    """Returns all weights of the checkpoint `source`, on one device."""
    checkpoint = open_checkpoint(source)
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], "model"), jax.P())
    shapes = get_parameter_shapes(checkpoint.config)
    targets = {name: jax.ShapeDtypeStruct(shape, dtype, sharding=sharding) for name, shape in shapes.items()}
    return read_parameters(checkpoint, targets)


def assert_weights_equal(actual, expected):
    """Asserts equal names, values, shapes and dtypes."""
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_array_equal(actual[name], value, err_msg=name, strict=True)
