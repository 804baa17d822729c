import dataclasses
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t5peek.checkpoints import open_checkpoint, read_parameters
from t5peek.common.errors import UserError
from t5peek.common.multihost import connect_hosts
from t5peek.nn.parameters import get_parameter_axes
from tests.checkpoints import writers
from tests.checkpoints.formats import FORMAT_WRITERS, V1_1, assert_weights_equal, load_weights

PARAMETERS = writers.make_random_parameters(V1_1)


@pytest.fixture(scope="module", params=["safetensors", "flax", "t5x", "t5x_stacked"])
def checkpoint_directory(request, tmp_path_factory):
    return FORMAT_WRITERS[request.param](tmp_path_factory.mktemp(request.param), V1_1, PARAMETERS)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(data=st.data())
def test_region_read_equals_slice_of_weight(checkpoint_directory, data):
    name = data.draw(st.sampled_from(sorted(PARAMETERS)))
    bounds = [st.lists(st.integers(0, size), min_size=2, max_size=2, unique=True) for size in PARAMETERS[name].shape]
    region = tuple(slice(*sorted(data.draw(pair))) for pair in bounds)
    np.testing.assert_array_equal(
        open_checkpoint(checkpoint_directory).tensors[name].read(region), PARAMETERS[name][region]
    )


def test_weights_are_rounded_to_target_dtype(checkpoint_directory):
    assert_weights_equal(
        load_weights(checkpoint_directory, jnp.bfloat16),
        {name: value.astype(jnp.bfloat16) for name, value in PARAMETERS.items()},
    )


def test_larger_target_is_padded_with_zeros(checkpoint_directory):
    tensor = open_checkpoint(checkpoint_directory).tensors["embedding"].pad_to((24, 12))
    expected = np.pad(PARAMETERS["embedding"], [(0, 4), (0, 0)])
    for region in (np.s_[0:24, 0:12], np.s_[18:22, 3:5], np.s_[20:24, 0:12], np.s_[22:24, 0:12]):
        np.testing.assert_array_equal(tensor.read(region), expected[region])


@pytest.mark.slow
def test_two_hosts_read_each_tensor_once_and_share_errors(tmp_path):
    FORMAT_WRITERS["mesh_tensorflow"](tmp_path, V1_1, PARAMETERS)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    variables = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu", "JAX_COORDINATOR_BIND_ADDRESS": address}
    script = "import sys; from tests.checkpoints.test_streaming import check_shards; check_shards(*sys.argv[1:])"

    def run_host(rank):
        command = [sys.executable, "-c", script, tmp_path, address, rank]
        environment = os.environ | variables | {"XLA_FLAGS": ""}
        return subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[2], text=True, timeout=300)

    with ThreadPoolExecutor(2) as pool:
        first, second = (json.loads(output.splitlines()[-1]) for output in pool.map(run_host, "01"))
    assert sorted(first + second) == sorted(PARAMETERS)
    assert abs(len(first) - len(second)) <= 1


def check_shards(directory, address, rank):
    with connect_hosts(address, 2, int(rank)):
        print(json.dumps(load_and_list_reads(directory)))


def load_and_list_reads(directory):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)).T, ("data", "model"))
    checkpoint = open_checkpoint(directory)
    reads = []
    targets = {}
    for name, axes in get_parameter_axes(V1_1).items():
        spec = jax.P(*("model" if axis in ("heads", "mlp", "vocab") else None for axis in axes))
        targets[name] = jax.ShapeDtypeStruct(PARAMETERS[name].shape, np.float32, sharding=jax.NamedSharding(mesh, spec))

    def record_reads(name, tensor):
        def read(region):
            reads.append(name)
            return tensor.read(region)

        return dataclasses.replace(tensor, read=read)

    tensors = {name: record_reads(name, tensor) for name, tensor in checkpoint.tensors.items()}
    loaded = read_parameters(dataclasses.replace(checkpoint, tensors=tensors), targets)
    assert loaded["encoder/0/self_attention/o"].addressable_shards[0].data.shape == (12, 2, 3)
    for name, array in loaded.items():
        assert array.sharding == targets[name].sharding
        for shard in array.addressable_shards:
            np.testing.assert_array_equal(shard.data, PARAMETERS[name][shard.index])

    def raise_checksum_error(_region):
        raise ValueError("CRC-32C mismatch")

    damaged = checkpoint.tensors | {"embedding": dataclasses.replace(tensors["embedding"], read=raise_checksum_error)}
    with pytest.raises(UserError, match="CRC-32C"):
        read_parameters(dataclasses.replace(checkpoint, tensors=damaged), targets)
    return reads
