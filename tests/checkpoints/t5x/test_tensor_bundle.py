import io

import google_crc32c
import numpy as np
import pyarrow
import pytest
from etils import epath

from t5peek.checkpoints.t5x import tensor_bundle
from t5peek.common.errors import UserError
from tests.checkpoints import writers
from tests.checkpoints.formats import V1_1, load_weights


def test_index_with_many_blocks_and_shards_matches_tensorflow(tmp_path):
    import tensorflow as tf

    random = np.random.default_rng(0)
    # Long names spread the index over several blocks.
    names = [f"{index:04d}/{random.bytes(100).hex()}" for index in range(3000)]
    for shard_index, dtype in enumerate((tf.float32, tf.bfloat16)):
        shard_names = names[shard_index::2]
        tensors = [tf.cast(random.normal(size=(2, 3)), dtype) for _ in shard_names]
        tf.raw_ops.SaveV2(
            prefix=f"{tmp_path}/{shard_index}", tensor_names=shard_names, shape_and_slices=[""] * 1500, tensors=tensors
        )
    prefixes = [f"{tmp_path}/{shard_index}" for shard_index in range(2)]
    tf.raw_ops.MergeV2Checkpoints(checkpoint_prefixes=prefixes, destination_prefix=f"{tmp_path}/model.ckpt-1")
    expected = tf.train.load_checkpoint(f"{tmp_path}/model.ckpt-1")
    actual = tensor_bundle.list_tensors(epath.Path(tmp_path / "model.ckpt-1.index"))
    assert [tensor.name for tensor in actual] == names
    for tensor in actual[::97]:
        np.testing.assert_array_equal(tensor.read(np.s_[0:2, 0:3]), expected.get_tensor(tensor.name), strict=True)


def test_snappy_index_block_is_decompressed():
    entries = b"\x00\x03\x01keyA\x02\x01\x01gB"
    block = pyarrow.compress(entries + (0).to_bytes(4, "little") + (1).to_bytes(4, "little"), "snappy", True) + b"\x01"
    checksum = google_crc32c.value(block)
    table = block + (((checksum >> 15 | checksum << 17) + 0xA282EAD8) % 2**32).to_bytes(4, "little")
    handle = io.BytesIO(bytes([0, len(block) - 1]))
    assert list(tensor_bundle._iterate_block(table, handle)) == [(b"key", b"A"), (b"keg", b"B")]


def test_flipped_bit_in_mesh_tensorflow_data_is_rejected(tmp_path):
    writers.write_mesh_tensorflow(tmp_path, V1_1, writers.make_random_parameters(V1_1))
    data_path = tmp_path / "model.ckpt-10.data-00000-of-00001"
    content = bytearray(data_path.read_bytes())
    content[len(content) // 2] ^= 1
    data_path.write_bytes(content)
    with pytest.raises(UserError, match="CRC-32C"):
        load_weights(tmp_path)
