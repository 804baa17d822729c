import dataclasses
import os
import shutil
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t5peek.checkpoints import open_checkpoint
from t5peek.common.errors import UserError
from t5peek.common.input_warnings import InputWarning
from t5peek.common.storage import upload_directory
from tests.checkpoints import writers
from tests.checkpoints.formats import FORMAT_WRITERS, V1_0, V1_1, assert_weights_equal, load_weights

PARAMETERS = writers.make_random_parameters(V1_1)


@pytest.fixture(scope="module", params=FORMAT_WRITERS)
def checkpoint_directory(request, tmp_path_factory):
    return FORMAT_WRITERS[request.param](tmp_path_factory.mktemp(request.param) / "a model", V1_1, PARAMETERS)


def test_every_format_round_trips(checkpoint_directory):
    checkpoint = open_checkpoint(checkpoint_directory)
    assert (checkpoint.config, checkpoint.vocabulary_path, checkpoint.release) == (V1_1, None, None)
    assert open_checkpoint(checkpoint.source) == checkpoint
    assert_weights_equal(load_weights(checkpoint_directory), PARAMETERS)


@pytest.mark.parametrize("name", FORMAT_WRITERS)
def test_identity_depends_on_content_and_not_on_location(name, tmp_path):
    parameters = writers.make_random_parameters(V1_0)
    first = FORMAT_WRITERS[name](tmp_path / "first", V1_0, parameters)
    assert open_checkpoint(first).config == V1_0
    assert_weights_equal(load_weights(first), parameters)

    parameters["encoder/1/self_attention/k"][0, 0, 0] += 1
    changed = FORMAT_WRITERS[name](tmp_path / "changed", V1_0, parameters)
    copy = shutil.copytree(first, tmp_path / "copy", copy_function=shutil.copyfile)
    assert open_checkpoint(copy).identity == open_checkpoint(first).identity != open_checkpoint(changed).identity


def test_identity_detects_one_changed_value_in_large_file(tmp_path):
    config = dataclasses.replace(V1_0, vocab_size=200_000)
    parameters = writers.make_random_parameters(config)
    before = open_checkpoint(writers.write_hugging_face(tmp_path, config, parameters)).identity
    parameters["embedding"][123_456, 0] += 1
    assert open_checkpoint(writers.write_hugging_face(tmp_path, config, parameters)).identity != before


@settings(derandomize=True, max_examples=8, deadline=None)
@given(file_index=st.integers(0, 1000), size_fraction=st.floats(0, 0.99))
def test_truncated_file_is_rejected_unless_unused(checkpoint_directory, tmp_path_factory, file_index, size_fraction):
    copy = shutil.copytree(checkpoint_directory, tmp_path_factory.mktemp("truncated") / "model")
    files = sorted(file for file in copy.rglob("*") if file.is_file() and file.suffix != ".gin")
    file = files[file_index % len(files)]
    os.truncate(file, int(file.stat().st_size * size_fraction))
    try:
        loaded = load_weights(copy)
    except UserError as error:
        assert str(copy) in str(error) and "\n" not in str(error)
    else:
        assert_weights_equal(loaded, PARAMETERS)


@pytest.mark.parametrize(
    ("name", "file", "message"),
    [
        ("safetensors", "model.safetensors", "ends before shared.weight"),
        ("flax", "flax_model.msgpack", "ends before shared.embedding"),
        ("torch_zip", "pytorch_model.bin", "pytorch_model.bin"),
        ("torch_legacy", "pytorch_model.bin", r"ends before \S+.weight"),
        ("mesh_tensorflow", "model.ckpt-10.data-00000-of-00001", "decoder/block_000/"),
        ("t5x", "checkpoint_10/target.token_embedder.embedding/1.0", "token_embedder/embedding"),
    ],
)
def test_truncation_error_names_the_tensor_or_file(name, file, message, tmp_path):
    FORMAT_WRITERS[name](tmp_path, V1_1, PARAMETERS)
    os.truncate(tmp_path / file, (tmp_path / file).stat().st_size - 100)
    with pytest.raises(UserError, match=message):
        load_weights(tmp_path)


@pytest.mark.parametrize("name", ["safetensors", "mesh_tensorflow", "t5x"])
@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({"encoder/1/feed_forward/wo": None}, "missing: encoder/1/feed_forward/wo"),
        ({"output": None}, "missing: output"),
        ({"embedding": None}, "embedding"),
        ({"decoder/0/feed_forward/gate": PARAMETERS["output"]}, r"extra: decoder\S+gate"),
        ({"decoder/0/self_attention/v": PARAMETERS["decoder/0/self_attention/v"][:3]}, r"misshapen: dec.*\(9, 12\)"),
    ],
)
def test_missing_extra_and_misshapen_tensors_are_rejected(name, replacements, message, tmp_path):
    FORMAT_WRITERS[name](
        tmp_path, V1_1, {key: value for key, value in (PARAMETERS | replacements).items() if value is not None}
    )
    is_tied_by_transformers = name == "safetensors" and replacements.keys() <= {"output", "embedding"}
    with pytest.warns(InputWarning) if is_tied_by_transformers else pytest.raises(UserError, match=message):
        open_checkpoint(tmp_path)


def test_path_without_checkpoint_is_rejected(tmp_path):
    (tmp_path / "notes.txt").write_text("text")
    for source, message in [
        (tmp_path / "absent", "does not exist"),
        ("./absent/model", "does not exist"),
        (tmp_path, "no finished checkpoint"),
        (tmp_path / "notes.txt", "no finished checkpoint"),
        ("", "No model"),
    ]:
        with pytest.raises(UserError, match=message):
            open_checkpoint(source)


def test_excessive_layer_count_is_rejected(tmp_path):
    writers.write_hugging_face(tmp_path, V1_1, PARAMETERS)
    writers.write_hugging_face_config(tmp_path, dataclasses.replace(V1_1, encoder_layers=10**9))
    with pytest.raises(UserError, match="more than 1000 layers"):
        open_checkpoint(tmp_path)


def test_local_vocabulary_takes_precedence_over_release_vocabulary(tmp_path):
    directory = writers.write_t5x(tmp_path / "t5.1.1.xxl_ssm_nq", V1_1, PARAMETERS)
    checkpoint = open_checkpoint(directory)
    assert checkpoint.vocabulary_path == checkpoint.release.vocabulary
    (directory / "sentencepiece.model").touch()
    assert open_checkpoint(directory).vocabulary_path == str(directory / "sentencepiece.model")
    (directory / "spiece.model").touch()
    assert open_checkpoint(directory).vocabulary_path == str(directory / "spiece.model")


def test_bucket_gives_same_weights_and_identity_as_local_directory(checkpoint_directory, bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    upload_directory(checkpoint_directory, bucket)
    for state in checkpoint_directory.glob(
        "checkpoint_*/state"
    ):  # Orbax cannot rename in a bucket, and marks a finished step
        (bucket / state.parent.name / "commit_success.txt").write_bytes(b"")
    checkpoint = open_checkpoint(str(bucket))
    assert checkpoint.source.startswith(str(bucket))
    assert_weights_equal(load_weights(str(bucket)), PARAMETERS)
    assert checkpoint.identity == open_checkpoint(checkpoint_directory).identity


@pytest.mark.slow
def test_opening_local_directory_imports_no_slow_library(tmp_path):
    writers.write_hugging_face(tmp_path, V1_1, PARAMETERS)
    script = (
        "import sys; from t5peek.checkpoints import open_checkpoint; open_checkpoint(sys.argv[1]);"
        "print(sys.modules.keys() & {'tensorflow', 'torch', 'huggingface_hub', 'gin'})"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).strip() == "set()"
