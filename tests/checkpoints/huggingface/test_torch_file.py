import sys

import pytest
from etils import epath

from t5peek.checkpoints import open_checkpoint
from t5peek.checkpoints.huggingface import torch_file
from t5peek.common.errors import UserError
from tests.checkpoints import writers
from tests.checkpoints.formats import V1_0


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_state_dict_is_read_without_pytorch(zipped, dtype, tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    state = torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.Linear(5, 4)).to(getattr(torch, dtype))
    state = state.state_dict(keep_vars=True)
    torch.save(state, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    expected = {name: value.tolist() for name, value in state.items()}
    monkeypatch.setitem(sys.modules, "torch", None)
    tensors = torch_file.list_tensors(epath.Path(tmp_path / "pytorch_model.bin"))
    actual = {}
    for tensor in tensors:
        actual[tensor.name] = tensor.read(tuple(slice(0, size) for size in tensor.shape)).astype(float).tolist()
    assert actual == expected


def test_strided_view_is_rejected(tmp_path):
    torch = pytest.importorskip("torch")
    torch.save({"shared.weight": torch.zeros(4, 6)[:, ::2]}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="strided view"):
        torch_file.list_tensors(epath.Path(tmp_path / "pytorch_model.bin"))


@pytest.mark.parametrize("zipped", [True, False])
def test_pickled_code_is_not_executed(zipped, tmp_path):
    torch = pytest.importorskip("torch")

    class CreatesFileWhenUnpickled:
        def __reduce__(self):
            return open, (str(tmp_path / "created"), "w")

    writers.write_hugging_face_config(tmp_path, V1_0)
    torch.save(
        {"shared.weight": CreatesFileWhenUnpickled()},
        tmp_path / "pytorch_model.bin",
        _use_new_zipfile_serialization=zipped,
    )
    with pytest.raises(UserError, match="more than weights"):
        open_checkpoint(tmp_path)
    assert not (tmp_path / "created").exists()
