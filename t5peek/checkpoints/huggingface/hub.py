"""Downloads files from the Hugging Face hub into its cache. A cached file is used without contacting the hub."""

import contextlib
import re
from collections.abc import Sequence
from http import HTTPStatus

from etils import epath

from t5peek.checkpoints import files
from t5peek.checkpoints.huggingface.config_file import parse_config
from t5peek.checkpoints.huggingface.lora import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHT_FILES, read_adapter_settings
from t5peek.checkpoints.huggingface.reader import WEIGHT_FILES, list_shard_names
from t5peek.common.errors import UserError
from t5peek.tokenization.tokenizer import TOKENIZER_FILES


class HubUnavailableError(UserError):
    """The hub did not respond, so it is unknown whether a file exists."""


def is_model_name(source: str) -> bool:
    """Returns whether `source` has the form `[owner/]model[@revision]`."""
    return re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(@.+)?", source) is not None


def fetch_model(source: str) -> epath.Path:
    """Downloads a model's configuration, tokenizer and adapter, and its weights in one format.

    Args:
        source: The model's name, as `[owner/]model[@revision]`.

    Returns:
        The snapshot directory in the cache. Its name is the commit hash.

    Raises:
        UserError: If the model is unavailable, is not a T5, or has no weights.
    """
    repository, _, revision = source.partition("@")
    config_path = _fetch_configuration(repository, revision or None)
    snapshot = config_path.parent
    commit = snapshot.name
    is_adapter = config_path.name == ADAPTER_CONFIG_FILE
    # These reject what is not supported before its weights are downloaded.
    (read_adapter_settings if is_adapter else parse_config)(config_path)

    weight_files = ADAPTER_WEIGHT_FILES if is_adapter else WEIGHT_FILES
    weights_path = _fetch_first_file(repository, weight_files, snapshot)
    with contextlib.suppress(HubUnavailableError):  # cached weights must open offline
        for name in (ADAPTER_CONFIG_FILE, files.GENERATION_CONFIG_FILE, *TOKENIZER_FILES):
            _fetch_optional_file(repository, name, commit)
    if (snapshot / ADAPTER_CONFIG_FILE).exists() and not is_adapter:
        adapter_path = _fetch_first_file(repository, ADAPTER_WEIGHT_FILES, snapshot)
        weights_path = weights_path or adapter_path
    if weights_path is None:
        raise UserError(
            f"The Hugging Face hub has no weights for {source}: none of {', '.join(weight_files)}. Use another model."
        )
    for name in list_shard_names(weights_path):
        fetch_file(repository, name, commit)
    return snapshot


def fetch_tokenizer(source: str, name: str, *, with_siblings: bool) -> epath.Path:
    """Downloads a tokenizer.

    Args:
        source: The model's name, as `[owner/]model[@revision]`.
        name: The tokenizer's main file.
        with_siblings: Whether to download the tokenizer's other files too, if the hub is available.

    Returns:
        The main file's path in the cache.
    """
    repository, _, revision = source.partition("@")
    path = fetch_file(repository, name, revision or None)
    with contextlib.suppress(HubUnavailableError):
        for sibling in TOKENIZER_FILES if with_siblings else ():
            _fetch_optional_file(repository, sibling, path.parent.name)
    return path


def may_have_file(source: str, name: str) -> bool:
    """Returns False if the cache or the hub says that the model `source`, as `name@commit`, lacks the file `name`."""
    repository, _, commit = source.partition("@")
    try:
        return _fetch_optional_file(repository, name, commit) is not None
    except HubUnavailableError:
        return True


def fetch_file(repository: str, name: str, revision: str | None = None) -> epath.Path:
    """Downloads one file, unless it is cached.

    Args:
        repository: The model's name, as `[owner/]model`.
        name: The file's name in the repository.
        revision: A commit, branch or tag. None is the default branch.

    Returns:
        The file's path in the cache.

    Raises:
        UserError: If the model or the file does not exist, or the hub is unavailable.
    """
    path = _fetch_optional_file(repository, name, revision)
    if path is None:
        model_name = _format_model_name(repository, revision)
        raise UserError(f"{model_name} is not a path here, and has no {name} on the Hugging Face hub. Check the name.")
    return path


def _fetch_configuration(repository: str, revision: str | None) -> epath.Path:
    """Returns the path of `config.json`, or that of `adapter_config.json` for a repository that has only an adapter."""
    return (
        _fetch_optional_file(repository, files.CONFIG_FILE, revision)
        or _fetch_optional_file(repository, ADAPTER_CONFIG_FILE, revision)
        or fetch_file(repository, files.CONFIG_FILE, revision)  # raises the error for a missing file
    )


def _fetch_first_file(repository: str, names: Sequence[str], snapshot: epath.Path) -> epath.Path | None:
    lazy_downloads = (_fetch_optional_file(repository, name, snapshot.name) for name in names)
    return files.find_first_file(snapshot, names) or next(filter(None, lazy_downloads), None)


def _fetch_optional_file(repository: str, name: str, revision: str | None) -> epath.Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    model_name = _format_model_name(repository, revision)
    with files.wrap_read_errors(f"{name} of {model_name}"):
        try:
            cached = try_to_load_from_cache(repository, name, revision=revision)
            if cached is None:
                return epath.Path(hf_hub_download(repository, name, revision=revision))
            return epath.Path(cached) if isinstance(cached, str) else None  # the cache also records missing files
        except errors.RemoteEntryNotFoundError:
            return None
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError) as error:
            raise UserError(
                f"{model_name} is neither a path here nor a model on the Hugging Face hub "
                f"({type(error).__name__}). Check the spelling; for a private model, run `hf auth login`."
            ) from error
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
            cause = error.__cause__ or error
            if isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == HTTPStatus.NOT_FOUND:
                return None  # a mirror's 404 lacks the header by which the client recognises a missing file
            raise HubUnavailableError(
                f"{model_name} is not a path here, its {name} is not cached, and the Hugging Face hub cannot be reached"
                f" ({type(cause).__name__}). Check the connection and HF_HUB_OFFLINE, and try again."
            ) from error


def _format_model_name(repository: str, revision: str | None) -> str:
    return f"{repository}@{revision}" if revision else repository
