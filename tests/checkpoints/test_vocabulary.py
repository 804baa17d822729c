import pytest

from t5peek.checkpoints import read_tokenizer
from t5peek.common.errors import UserError


def test_directory_or_missing_file_is_rejected(tmp_path):
    for path in (tmp_path, tmp_path / "absent.model"):
        with pytest.raises(UserError, match="not a vocabulary file"):
            read_tokenizer(path)
