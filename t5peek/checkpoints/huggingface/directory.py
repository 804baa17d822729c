"""Finds the model in a directory that transformers, its `Trainer` or peft wrote."""

import dataclasses

from etils import epath

from t5peek.checkpoints import files
from t5peek.checkpoints.huggingface import hub, lora, reader
from t5peek.checkpoints.raw_checkpoint import RawCheckpoint
from t5peek.common.errors import UserError
from t5peek.common.storage import make_path

_STEP_PATTERN = r"checkpoint-(\d+)"
_TRAINER_STATE_FILE = "trainer_state.json"  # the last file of a step that Trainer writes


def read_checkpoint(path: epath.Path) -> RawCheckpoint | None:
    """Opens a Hugging Face checkpoint.

    Args:
        path: The directory of a model or an adapter; a weights file in it, which selects that format; or a `Trainer`'s
            output directory, whose latest finished step is opened unless it has a final model.

    Returns:
        The checkpoint with its adapter merged, or None if `path` contains none in this format.
    """
    is_file = path.name in (*reader.WEIGHT_FILES, *lora.ADAPTER_WEIGHT_FILES) and path.exists()
    if not is_file and not _has_weights(path) and path.is_dir():
        path = (
            files.find_latest_step(path, _STEP_PATTERN, _is_step_finished)
            or files.find_latest_step(path, _STEP_PATTERN, _has_weights)
            or path
        )
    directory = path.parent if is_file else path
    weights_path = path if path.name in reader.WEIGHT_FILES else None
    # A Trainer that was not given the tokenizer saves none in its steps.
    is_step = directory.name.startswith("checkpoint-")
    tokenizer_directories = [directory, directory.parent] if is_step else [directory]

    if (directory / lora.ADAPTER_CONFIG_FILE).exists():
        adapter = lora.read_adapter(directory)
        base_directory = _locate_base_model(directory, adapter)
        raw = reader.read_model(base_directory, weights_path, adapter)
        tokenizer_directories.append(base_directory)
    elif adapter_path := files.find_first_file(directory, lora.ADAPTER_WEIGHT_FILES):
        raise UserError(f"{adapter_path} has no {lora.ADAPTER_CONFIG_FILE} beside it. Add that file, or remove this.")
    elif (directory / files.CONFIG_FILE).exists():
        raw = reader.read_model(directory, weights_path)
    else:
        return None
    return dataclasses.replace(raw, path=path, tokenizer_directories=tokenizer_directories)


def _has_weights(directory: epath.Path) -> bool:
    return files.find_first_file(directory, (*reader.WEIGHT_FILES, *lora.ADAPTER_WEIGHT_FILES)) is not None


def _is_step_finished(directory: epath.Path) -> bool:
    return _has_weights(directory) and (directory / _TRAINER_STATE_FILE).exists()


def _locate_base_model(directory: epath.Path, adapter: lora.Adapter) -> epath.Path:
    """Returns the directory of the model that `adapter`, which is in `directory`, was trained on."""
    if (directory / files.CONFIG_FILE).exists() and files.find_first_file(directory, reader.WEIGHT_FILES):
        return directory
    name = str(adapter.settings.get("base_model_name_or_path") or "")
    remedy = f"Correct base_model_name_or_path in {adapter.files[0]}, or copy the base model's files beside it."
    if not name:
        raise UserError(f"The adapter in {directory} names no base model. {remedy}")
    # A relative path was relative to the working directory of the training run, usually an ancestor of its output.
    candidates = [make_path(name), *(ancestor / name for ancestor in [directory, *directory.parents][:3])]
    base_directory = next((path for path in candidates if (path / files.CONFIG_FILE).exists()), None)
    if base_directory is None:
        if not hub.is_model_name(name):
            raise UserError(f"{name}, the base model of the adapter in {directory}, does not exist. {remedy}")
        revision = adapter.settings.get("revision")
        try:
            base_directory = hub.fetch_model(f"{name}@{revision}" if revision else name)
        except UserError as error:
            raise UserError(f"Cannot open the base model of the adapter in {directory}: {error} {remedy}") from error
    if (base_directory / lora.ADAPTER_CONFIG_FILE).exists():
        raise UserError(f"{name}, the base model of the adapter in {directory}, has an adapter too. {remedy}")
    return base_directory
