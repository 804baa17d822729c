import shutil
from pathlib import Path
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from huggingface_hub import constants, errors

from t5peek.checkpoints import open_checkpoint, read_tokenizer
from t5peek.common.errors import UserError
from t5peek.engine.loading import plan_model
from tests.checkpoints import writers
from tests.checkpoints.formats import FORMAT_WRITERS, V1_0, assert_weights_equal, load_weights
from tests.tokenization.tokenizer_files import write_json

PARAMETERS = writers.make_random_parameters(V1_0)


class FakeHub:
    """Serves one directory as `owner/model` into a cache with the hub's layout."""

    def __init__(self, root):
        self.files = root / "files"
        self.cache = root / "cache"
        self.commit = "a" * 40
        self.is_online = True
        self.is_mirror = False
        self.downloads = []

    def download(self, repository, name, revision):
        if not self.is_online:
            raise errors.LocalEntryNotFoundError(name)
        if repository != "owner/model":
            raise errors.RepositoryNotFoundError(repository, response=mock.MagicMock())
        if not (self.files / name).exists():
            if self.is_mirror:
                cause = errors.HfHubHTTPError(name, response=mock.MagicMock(status_code=404))
                raise errors.LocalEntryNotFoundError(name) from cause
            raise errors.RemoteEntryNotFoundError(name, response=mock.MagicMock())
        model = self.cache / "models--owner--model"
        snapshot = model / "snapshots" / (revision or self.commit)
        for directory in (snapshot, model / "refs"):
            directory.mkdir(parents=True, exist_ok=True)
        (model / "refs" / "main").write_text(self.commit)
        self.downloads.append(name)
        return shutil.copy(self.files / name, snapshot)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    fake = FakeHub(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(fake.cache))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fake.download)
    return fake


def test_one_format_is_downloaded_and_then_opens_offline(hub):
    for name in ("flax", "safetensors_shards"):
        FORMAT_WRITERS[name](hub.files, V1_0, PARAMETERS)
    checkpoint = open_checkpoint("owner/model")
    assert len(hub.downloads) == 5 and "flax_model.msgpack" not in hub.downloads
    assert checkpoint.source == f"owner/model@{hub.commit}"
    assert open_checkpoint(f"owner/model@{'b' * 40}").identity != checkpoint.identity

    hub.is_online = False
    assert open_checkpoint("owner/model") == open_checkpoint(checkpoint.source)
    assert open_checkpoint("owner/model").identity == checkpoint.identity
    assert_weights_equal(load_weights("owner/model"), PARAMETERS)


def test_other_model_type_is_rejected_before_weights_are_downloaded(hub):
    writers.write_hugging_face(hub.files, V1_0, PARAMETERS)
    writers.write_hugging_face_config(hub.files, V1_0, model_type="gpt2")
    with pytest.raises(UserError, match="not a T5"):
        open_checkpoint("owner/model")
    assert hub.downloads == ["config.json"]


def test_missing_model_or_weights_are_reported(hub):
    writers.write_hugging_face_config(hub.files, V1_0)
    with pytest.raises(UserError, match="no weights for owner/model"):
        open_checkpoint("owner/model")
    with pytest.raises(UserError, match="owner/other is neither a path"):
        open_checkpoint("owner/other")


@pytest.mark.parametrize("uncached_name", ["config.json", "model.safetensors", "spiece.model"])
def test_outage_is_not_reported_as_a_missing_file(hub, tiny_directory, uncached_name):
    shutil.copytree(tiny_directory, hub.files)
    open_checkpoint("owner/model")
    next(hub.cache.rglob(uncached_name)).unlink()
    hub.is_online = False
    with pytest.raises(UserError, match=f"{uncached_name} is not cached, and the Hugging Face hub cannot be reached"):
        plan_model("owner/model")
    if uncached_name == "spiece.model":
        assert plan_model("owner/model", vocabulary=tiny_directory / uncached_name).text.tokenizer


def test_plain_404_of_a_mirror_is_a_missing_file(hub, tiny_directory):
    shutil.copytree(tiny_directory, hub.files)
    write_json(hub.files / "generation_config.json", {"max_length": 7})
    hub.is_mirror = True
    checkpoint = open_checkpoint("owner/model")
    assert Path(checkpoint.vocabulary_path).exists() and b"max_length" in checkpoint.generation_config


def test_tokenizer_files_and_adapter_are_downloaded(hub):
    writers.write_hugging_face(hub.files, V1_0, PARAMETERS)
    write_json(hub.files / "tokenizer_config.json", {"tokenizer_class": "ByT5Tokenizer"})
    expected = writers.write_lora_adapter(hub.files, PARAMETERS)
    checkpoint = open_checkpoint("owner/model")
    assert Path(checkpoint.vocabulary_path).name == "tokenizer_config.json"
    hub.is_online = False
    np.testing.assert_allclose(load_weights("owner/model")[writers.ADAPTED_WEIGHT], expected, atol=1e-5)


def test_base_model_of_a_local_adapter_is_downloaded(hub, tmp_path):
    writers.write_hugging_face(hub.files, V1_0, PARAMETERS)
    expected = writers.write_lora_adapter(tmp_path / "adapter", PARAMETERS, base_model_name_or_path="owner/model")
    np.testing.assert_allclose(load_weights(tmp_path / "adapter")[writers.ADAPTED_WEIGHT], expected, atol=1e-5)


@pytest.mark.slow
def test_t5_small_matches_the_safetensors_library():
    checkpoint = open_checkpoint("google-t5/t5-small")
    expected = safetensors.numpy.load_file(Path(checkpoint.vocabulary_path).with_name("model.safetensors"))
    del expected["decoder.block.0.layer.1.EncDecAttention.relative_attention_bias.weight"]
    actual = writers.convert_to_hugging_face(checkpoint.config, load_weights(checkpoint.source))
    assert actual.keys() == expected.keys() and all((actual[name] == expected[name]).all() for name in expected)

    tokenizer = read_tokenizer("hf://google-t5/t5-small/spiece.model")
    assert len(tokenizer) == 32100 and tokenizer.digest == read_tokenizer(checkpoint.vocabulary_path).digest
