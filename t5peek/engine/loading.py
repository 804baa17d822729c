"""From a model's name or path to a `Model`: first the fast checks, then the weights."""

import dataclasses
import os
from typing import get_args

from t5peek.checkpoints import Checkpoint, open_checkpoint, read_parameters, read_tokenizer
from t5peek.checkpoints.huggingface.generation_file import list_unapplied_options
from t5peek.common.arguments import check_choice, check_integer, spell_setting
from t5peek.common.constants import Tokenization
from t5peek.common.errors import UserError
from t5peek.common.input_warnings import warn_about_input
from t5peek.engine.memory import DeviceProfile, plan_memory
from t5peek.engine.model import Model
from t5peek.engine.model_spec import ModelSpec
from t5peek.engine.process import configure_process
from t5peek.engine.sharding import build_abstract_weights, create_mesh
from t5peek.tokenization.limits import DEFAULT_MAX_INPUT_TOKENS, INPUT_TOKENS_CEILING
from t5peek.tokenization.prompts import PLACEHOLDER, TextCodec, check_placeholders
from t5peek.tokenization.tokenizer import Tokenizer

_MAX_SPARE_ROWS = 1024


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class ModelPlan(ModelSpec):
    """A validated model whose weights are still in `checkpoint`."""

    checkpoint: Checkpoint

    def load(self) -> Model:
        """Returns the model, with each weight streamed to its shards."""
        targets = build_abstract_weights(self.config, self.mesh, self.dtype, self.retained_units)
        spec_fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(ModelSpec)}
        return Model(weights=read_parameters(self.checkpoint, targets), **spec_fields)


def plan_model(
    source: str | os.PathLike,
    *,
    dtype: str | None = None,
    vocabulary: str | os.PathLike | None = None,
    tokenization: Tokenization | None = None,
    prompt: str | None = None,
    max_input_tokens: int = DEFAULT_MAX_INPUT_TOKENS,
    model_parallel: int | None = None,
    training: bool = False,
) -> ModelPlan:
    """Returns the plan for the arguments of `load`, without reading weights. With `training`, training must fit too."""
    configure_process()
    device = DeviceProfile.detect()  # a collective, so it precedes every check that could fail on only some hosts
    dtype_name = None if dtype is None else _get_dtype_name(dtype)
    check_placeholders(prompt)
    check_integer("max_input_tokens", max_input_tokens, 1, INPUT_TOKENS_CEILING)
    if tokenization is not None:
        check_choice("tokenization", tokenization, get_args(Tokenization))
    checkpoint = open_checkpoint(source)
    if options := list_unapplied_options(checkpoint.generation_config):
        warn_about_input(
            f"The model's generation settings have {', '.join(options)}. t5peek decodes greedily without them, so its "
            "answers may differ from those of transformers' generate(). Exports keep the settings."
        )
    metadata = checkpoint.prompt_metadata
    if prompt is None:
        prompt = metadata.prompt or PLACEHOLDER
    tokenizer = _load_tokenizer(checkpoint, vocabulary, tokenization)
    text = TextCodec(
        tokenizer,
        prompt,
        metadata.prefix,
        checkpoint_special_ids=checkpoint.special_ids,
        max_input_tokens=max_input_tokens,
    )
    if dtype_name is None:
        dtype_name = checkpoint.release.dtype if checkpoint.release else "float32"
    planner = plan_memory(
        checkpoint.config, dtype_name, model_parallel, device, checkpoint.retained_units, training=training
    )
    return ModelPlan(
        checkpoint=checkpoint,
        text=text,
        mesh=create_mesh(planner.model_parallel),
        memory_planner=planner,
        trained_on=metadata.trained_on,
        generation_config=checkpoint.generation_config,
    )


def load(
    source: str | os.PathLike,
    *,
    dtype: str | None = None,
    vocabulary: str | os.PathLike | None = None,
    tokenization: Tokenization | None = None,
    prompt: str | None = None,
    max_input_tokens: int = DEFAULT_MAX_INPUT_TOKENS,
    model_parallel: int | None = None,
) -> Model:
    """Loads a T5, mT5, UMT5 or ByT5, and merges its LoRA adapter if it has one.

    Args:
        source: A hub name, a directory, a checkpoint path or a `gs://` path. The format is detected. A directory of
            several steps gives the latest.
        dtype: `float32` or `bfloat16`. By default that of a released closed-book model, else `float32`.
        vocabulary: A tokenizer's file or directory. By default the checkpoint's own, or the released model's.
        tokenization: `transformers` or `seqio`, whose token ids differ around sentinels and other special tokens. By
            default the one that belongs to the checkpoint's format.
        prompt: A template with `{question}`. By default that of a released closed-book model, else the bare question.
        max_input_tokens: A longer input, with its prompt, is rejected. Memory grows with the square of the length.
        model_parallel: The number of devices that each layer is split over. By default the fewest that fit.

    Returns:
        The model, on all available devices.

    Raises:
        UserError: An argument is invalid, the checkpoint cannot be read, or the model does not fit.
    """
    return plan_model(
        source,
        dtype=dtype,
        vocabulary=vocabulary,
        tokenization=tokenization,
        prompt=prompt,
        max_input_tokens=max_input_tokens,
        model_parallel=model_parallel,
    ).load()


def _get_dtype_name(dtype: object) -> str:
    name = getattr(dtype, "__name__", str(dtype))
    if name not in ("float32", "bfloat16"):
        reason = " T5's feed-forward outputs overflow float16." if name == "float16" else ""
        raise UserError(f"{spell_setting('dtype')} must be float32 or bfloat16, not {name}.{reason}")
    return name


def _load_tokenizer(
    checkpoint: Checkpoint, vocabulary: str | os.PathLike | None, tokenization: Tokenization | None
) -> Tokenizer | None:
    own_path = checkpoint.vocabulary_path
    path = own_path if vocabulary is None else os.fspath(vocabulary)
    if path is None:
        return None
    if tokenization == "seqio" and path.endswith(".json"):
        raise UserError(
            f"{path} is not a SentencePiece model, which seqio needs. Leave {spell_setting('tokenization')} unset."
        )
    tokenization = tokenization or checkpoint.tokenization
    tokenizer = read_tokenizer(path, tokenization, checkpoint.config)
    row_count = checkpoint.config.vocab_size
    # An embedding may have any number of spare rows, but far more rows than tokens suggests another model's vocabulary.
    is_too_small = own_path is None and row_count - len(tokenizer) > max(len(tokenizer), _MAX_SPARE_ROWS)
    if len(tokenizer) > row_count or is_too_small:
        raise UserError(
            f"{path} has {len(tokenizer):,} tokens, but the model's embedding has {row_count:,} rows. "
            f"Set {spell_setting('vocabulary')} to the tokenizer that the model was trained with."
        )
    if own_path not in (None, path):
        _check_same_tokens(tokenizer, checkpoint, tokenization)
    # transformers takes the ids at which decoding starts and stops from the model, and seqio from the vocabulary.
    if tokenization == "transformers" or checkpoint.generation_config:
        own_ids = tokenizer.special_ids
        tokenizer.special_ids = checkpoint.special_ids._replace(pad=own_ids.pad, eos=own_ids.eos)
    return tokenizer


def _check_same_tokens(tokenizer: Tokenizer, checkpoint: Checkpoint, tokenization: Tokenization) -> None:
    """Raises `UserError` if `tokenizer` has other tokens than the one beside `checkpoint`."""
    own_path = checkpoint.vocabulary_path or ""
    # A remote file may be unreachable, which is a reason to name a copy.
    if own_path.startswith("hf://") or (checkpoint.release and own_path == checkpoint.release.vocabulary):
        return
    if read_tokenizer(own_path, tokenization, checkpoint.config).list_pieces() != tokenizer.list_pieces():
        raise UserError(
            f"{tokenizer.source} has other tokens than the model's own {own_path}. "
            f"Leave {spell_setting('vocabulary')} unset."
        )
