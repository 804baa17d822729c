"""Resolves a model name or path to a validated checkpoint."""

import dataclasses
import functools
import os
import re
from collections.abc import Mapping, Sequence

from etils import epath

from t5peek.checkpoints import files, native
from t5peek.checkpoints.huggingface import directory as huggingface_reader
from t5peek.checkpoints.huggingface import generation_file, hub, lora
from t5peek.checkpoints.raw_checkpoint import PromptMetadata, RawCheckpoint
from t5peek.checkpoints.releases import Release, find_release
from t5peek.checkpoints.t5x import mesh_tensorflow
from t5peek.checkpoints.t5x import reader as t5x_reader
from t5peek.checkpoints.tensors import LazyTensor
from t5peek.checkpoints.vocabulary import locate_vocabulary
from t5peek.common.constants import DEFAULT_MODEL, Tokenization
from t5peek.common.errors import UserError
from t5peek.common.hashing import digest_json
from t5peek.common.input_warnings import warn_about_input
from t5peek.common.storage import make_path
from t5peek.nn.config import T5Config
from t5peek.nn.parameters import fold_head_axes, get_parameter_axes, get_parameter_shapes
from t5peek.nn.units import RetainedUnits
from t5peek.tokenization.tokenizer import PIPELINE_FILE, SENTENCEPIECE_FILE, T5_SPECIAL_IDS, SpecialIds

_READERS = (native, mesh_tensorflow, t5x_reader, huggingface_reader)  # in order of precedence
# Google's hub models that learned their sentinels from seqio's ids, and fill a blank worse with transformers' ids.
_SPAN_PRETRAINED_MODEL = re.compile(r"(google-t5/|google/)?t5-", re.IGNORECASE)
_MAX_LAYERS = 1000
_MAX_LISTED_NAMES = 4


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A checkpoint whose tensors match its configuration. `read_parameters` loads their values.

    Attributes:
        config: The architecture.
        source: The name or path that reopens exactly this step or revision.
        revision: The hub commit, or "" for a checkpoint that was opened by path or has an adapter.
        vocabulary_path: The location of the tokenizer's main file, or None if it is unknown.
        tokenization: The library whose token ids the model was trained with.
        special_ids: Those in the generation settings, or else T5's.
        generation_config: The content of transformers' `generation_config.json`, which exports copy, or None.
        release: The closed-book release that `source` names, or None.
        retained_units: The units of the pruned sublayers.
        prompt_metadata: The prompt format and the training data.
        tensors: The weights, with the names and shapes of `get_parameter_shapes`.
        fingerprint_files: Files whose content changes when the weights do.
    """

    config: T5Config
    source: str
    revision: str
    vocabulary_path: str | None
    tokenization: Tokenization
    special_ids: SpecialIds
    generation_config: bytes | None = dataclasses.field(repr=False)
    release: Release | None
    retained_units: RetainedUnits = dataclasses.field(repr=False, compare=False)
    prompt_metadata: PromptMetadata
    tensors: Mapping[str, LazyTensor] = dataclasses.field(repr=False, compare=False)
    fingerprint_files: Sequence[epath.Path] = dataclasses.field(repr=False, compare=False)

    @functools.cached_property
    def weights_fingerprint(self) -> str:
        """The hub commit, or else a hash of the files' content. It does not depend on their location."""
        return self.revision or files.compute_fingerprint(self.fingerprint_files)

    @property
    def identity(self) -> str:
        """The digest of the configuration, the weights and the special ids, which run directories store."""
        content = [native.serialize_config(self.config), self.weights_fingerprint]
        if self.special_ids != T5_SPECIAL_IDS:
            content.append(generation_file.serialize_special_ids(self.special_ids))
        return digest_json(content)


def open_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """Detects a checkpoint's format and validates its tensors' names and shapes, without loading the weights.

    Args:
        source: A local path, a `gs://` path, or a hub name such as `owner/model[@revision]`, which is downloaded.
            A directory of training steps opens its latest finished step.

    Returns:
        The validated checkpoint.

    Raises:
        UserError: If `source` is missing, damaged, or not a supported T5.
    """
    location = os.fspath(source)
    if not location:
        raise UserError(f"No model was given. Use a hub name, such as {DEFAULT_MODEL}, or a checkpoint's path.")
    # Symbolic links are not resolved: files in the hub's cache link to blobs that are named by hash.
    path = make_path(location if "://" in location else os.path.abspath(make_path(location)))  # noqa: PTH100
    with files.wrap_read_errors(location):
        raw = next(filter(None, (reader.read_checkpoint(path) for reader in _READERS)), None)
        exists = raw is not None or path.exists()

    revision = ""
    if not exists and isinstance(source, str) and hub.is_model_name(location):
        snapshot = hub.fetch_model(location)
        with files.wrap_read_errors(location):
            raw = huggingface_reader.read_checkpoint(snapshot)
        revision = snapshot.name
    if raw is None:
        raise UserError(
            f"{location} {'contains no finished checkpoint' if exists else 'does not exist'}. Use a hub name, "
            "a directory that transformers, its Trainer or peft saved, a T5X directory (checkpoint_N), a Mesh "
            "TensorFlow checkpoint (model.ckpt-N) or a directory that finetune or export wrote."
        )

    resolved_source = f"{location.partition('@')[0]}@{revision}" if revision else os.fspath(raw.path)
    with files.wrap_read_errors(raw.directory):
        vocabulary_file = locate_vocabulary([*raw.tokenizer_directories, raw.directory])
        generation_config = generation_file.read_generation_config(raw.directory)
    vocabulary_path = os.fspath(vocabulary_file) if vocabulary_file else None
    if revision and not (vocabulary_file and (vocabulary_file.parent / PIPELINE_FILE).exists()):
        vocabulary_path = _check_cached_vocabulary(resolved_source, vocabulary_path)
    has_adapter = any(file.name == lora.ADAPTER_CONFIG_FILE for file in raw.fingerprint_files)
    release = find_release(resolved_source)
    default_metadata = PromptMetadata()
    if release:
        vocabulary_path = vocabulary_path or release.vocabulary
        default_metadata = PromptMetadata(release.prompt, trained_on=release.trained_on)
    return Checkpoint(
        config=raw.config,
        source=resolved_source,
        revision="" if has_adapter else revision,  # an adapter's commit does not identify its base model
        vocabulary_path=vocabulary_path,
        tokenization="seqio" if revision and _SPAN_PRETRAINED_MODEL.match(location) else raw.tokenization,
        special_ids=generation_file.parse_special_ids(generation_config, raw.config.vocab_size),
        generation_config=generation_config,
        release=release,
        retained_units=raw.retained_units,
        prompt_metadata=raw.prompt_metadata or default_metadata,
        tensors=_validate_tensors(raw, resolved_source),
        fingerprint_files=raw.fingerprint_files,
    )


def _check_cached_vocabulary(source: str, cached_path: str | None) -> str | None:
    """Returns the vocabulary location of the hub model `source`, of which no `tokenizer.json` is cached.

    During an outage, an uncached vocabulary gets an `hf://` location, so that only reading it reports the outage.
    """
    if cached_path is None:
        return f"hf://{source}/{SENTENCEPIECE_FILE}" if hub.may_have_file(source, SENTENCEPIECE_FILE) else None
    if hub.may_have_file(source, PIPELINE_FILE):
        warn_about_input(
            f"The Hugging Face hub cannot be reached, so the cached tokenizer of {source} may lack added tokens. "
            "Load the model once with a connection."
        )
    return cached_path


def _validate_tensors(raw: RawCheckpoint, source: str) -> dict[str, LazyTensor]:
    """Returns the tensors with their head axes unfolded. Raises `UserError` if one is missing, extra or misshapen."""
    config = raw.config
    if max(config.encoder_layers, config.decoder_layers) > _MAX_LAYERS:
        raise UserError(f"{source} declares more than {_MAX_LAYERS} layers per stack. Check its configuration.")
    shapes = get_parameter_shapes(config, raw.retained_units)
    extra = [tensor.name for name, tensor in raw.tensors.items() if name not in shapes]
    problems: dict[str, list[str]] = {"missing": [], "extra": extra, "misshapen": []}

    tensors = {}
    for name, axes in get_parameter_axes(config).items():
        tensor = raw.tensors.get(name)
        if tensor is None:
            problems["missing"].append(name)
            continue
        is_folded = "kv" in axes and len(tensor.shape) < len(axes)
        expected_shape = fold_head_axes(shapes[name], axes) if is_folded else shapes[name]
        if tensor.shape == expected_shape:
            tensors[name] = tensor.unfold_heads(axes.index("heads"), config.d_kv) if is_folded else tensor
        else:
            problems["misshapen"].append(f"{tensor.name} (read as {tensor.shape}, expected {expected_shape})")
    if any(problems.values()):
        details = "; ".join(f"{kind}: {_format_names(names)}" for kind, names in problems.items() if names)
        raise UserError(
            f"The tensors of {source} do not match its configuration; {details}. "
            "Check that the checkpoint is complete and that the configuration file belongs to it."
        )
    return tensors


def _format_names(names: list[str]) -> str:
    listed = ", ".join(names[:_MAX_LISTED_NAMES])
    return f"{listed} and {len(names) - _MAX_LISTED_NAMES} more" if len(names) > _MAX_LISTED_NAMES else listed
