"""Locates and reads a model's tokenizer files."""

import json
import os
from collections.abc import Iterable

from etils import epath

from t5peek.checkpoints.files import CONFIG_FILE, find_first_file, read_json, wrap_read_errors
from t5peek.checkpoints.huggingface import hub
from t5peek.checkpoints.huggingface.families import FAMILIES
from t5peek.common.arguments import spell_setting
from t5peek.common.constants import Tokenization
from t5peek.common.errors import UserError
from t5peek.common.storage import make_path
from t5peek.nn.config import T5Config
from t5peek.tokenization.pipeline_tokenizer import build_tokenizer
from t5peek.tokenization.pipelines import BYTE_CLASS, GENERIC_CLASS, T5_CLASS
from t5peek.tokenization.sentencepiece_tokenizer import SentencePieceTokenizer
from t5peek.tokenization.tokenizer import (
    BPE_VOCABULARY_FILE,
    PIPELINE_FILE,
    SENTENCEPIECE_FILE,
    TOKENIZER_CONFIG_FILE,
    TOKENIZER_FILES,
    Tokenizer,
)

_SENTENCEPIECE_FILES = (SENTENCEPIECE_FILE, "sentencepiece.model")  # Google's bucket uses the second name
_MAX_FILE_BYTES = 64 << 20  # the tokenizer.json of 250,000 pieces takes 17 MB


def locate_vocabulary(directories: Iterable[epath.Path]) -> epath.Path | None:
    """Returns the main file of the tokenizer in the first of `directories` that has one, or None."""
    for directory in directories:
        if path := find_first_file(directory, (*_SENTENCEPIECE_FILES, PIPELINE_FILE, BPE_VOCABULARY_FILE)):
            return path
        for path in (directory / TOKENIZER_CONFIG_FILE, directory / CONFIG_FILE):  # ByT5 has no vocabulary file
            if path.exists() and read_json(path).get("tokenizer_class") == BYTE_CLASS:
                return path
    return None


def read_tokenizer(
    location: str | os.PathLike[str], tokenization: Tokenization = "seqio", config: T5Config | None = None
) -> Tokenizer:
    """Reads a tokenizer.

    Args:
        location: A tokenizer's directory or one of its files, local or `gs://`; or `hf://owner/model/file`.
        tokenization: The library whose ids a SentencePiece file gives. Other files always give transformers' ids.
        config: The model's architecture. The tokenizer omits the sentinels and added tokens that it has no rows for.

    Returns:
        The tokenizer.

    Raises:
        UserError: If `location` is not a tokenizer, or is one that is not supported.
    """
    source = os.fspath(location)
    if source.startswith("hf://"):
        model_name, _, name = source.removeprefix("hf://").rpartition("/")
        path = hub.fetch_tokenizer(model_name, name, with_siblings=tokenization != "seqio" or name.endswith(".json"))
    else:
        path = make_path(source)
    row_count = config.vocab_size if config else None
    with wrap_read_errors(source):
        if path.is_dir():
            path = locate_vocabulary([path]) or path
        if tokenization == "seqio" and path.suffix != ".json":
            return SentencePieceTokenizer(_read_file(path), source=source, row_count=row_count)
        files = _read_transformers_files(path)
        rebuilds = FAMILIES[config.family].rebuilds_tokenizer if config else True
        try:
            return build_tokenizer(files, source=source, row_count=row_count, rebuilds=rebuilds)
        except UserError as error:
            raise UserError(f"{source}: {error}") from error


def _read_file(path: epath.Path) -> bytes:
    if not path.exists() or path.is_dir() or path.stat().length > _MAX_FILE_BYTES:
        raise UserError(
            f"{path} is not a vocabulary file of at most {_MAX_FILE_BYTES >> 20} MB. "
            f"Set {spell_setting('vocabulary')} to the model's {PIPELINE_FILE} or {SENTENCEPIECE_FILE}."
        )
    return path.read_bytes()


def _read_transformers_files(path: epath.Path) -> dict[str, bytes]:
    """Returns the files of the tokenizer that `path` belongs to. Its `tokenizer_config.json` names a class."""
    content = _read_file(path)
    if path.name in (*TOKENIZER_FILES, CONFIG_FILE):
        paths = [path.parent / name for name in TOKENIZER_FILES]
        files = {sibling.name: _read_file(sibling) for sibling in paths if sibling.exists()}
        config_path = path.parent / CONFIG_FILE
        class_name = read_json(config_path).get("tokenizer_class") if config_path.exists() else None
    else:
        files = {PIPELINE_FILE if path.suffix == ".json" else SENTENCEPIECE_FILE: content}
        class_name = None
    settings = json.loads(files.get(TOKENIZER_CONFIG_FILE, "{}"))
    if not settings.get("tokenizer_class"):
        is_unigram = PIPELINE_FILE not in files or isinstance(json.loads(files[PIPELINE_FILE])["model"]["vocab"], list)
        settings["tokenizer_class"] = class_name or (T5_CLASS if is_unigram else GENERIC_CLASS)
        files[TOKENIZER_CONFIG_FILE] = json.dumps(settings, indent=2).encode()
    return files
