"""Reads a model's generation settings: its special ids, and the decoding options that only transformers applies."""

import json
from typing import Any

from etils import epath

from t5peek.checkpoints.files import CONFIG_FILE, GENERATION_CONFIG_FILE, read_json
from t5peek.common.errors import UserError
from t5peek.tokenization.tokenizer import T5_SPECIAL_IDS, SpecialIds

# The options that change which tokens transformers generates, each with its value in plain greedy decoding.
_GREEDY_OPTIONS: dict[str, Any] = {
    "do_sample": False,
    "num_beams": 1,
    "min_length": 0,
    "min_new_tokens": 0,
    "repetition_penalty": 1,
    "encoder_repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "guidance_scale": 1,
    "bad_words_ids": [],
    "force_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "forced_decoder_ids": [],
    "exponential_decay_length_penalty": None,
    "penalty_alpha": 0,
    "watermarking_config": None,
}
# Before transformers 4.26, these and the options above were stored in config.json.
_OTHER_OPTIONS = ("max_length", "early_stopping", "length_penalty", "temperature", "top_k", "top_p", "typical_p")


def serialize_special_ids(special_ids: SpecialIds) -> dict[str, Any]:
    """Returns the entries of `config.json` or `generation_config.json` for `special_ids`."""
    eos_ids = special_ids.eos_ids
    return {
        "decoder_start_token_id": special_ids.decoder_start,
        "pad_token_id": special_ids.pad,
        "eos_token_id": eos_ids[0] if len(eos_ids) == 1 else list(eos_ids),
    }


def read_generation_config(directory: epath.Path) -> bytes | None:
    """Reads the generation settings of the model in `directory` into the content of one `generation_config.json`.

    Returns:
        That file, completed with any special ids that only `config.json` has. Without the file, the generation
        settings in `config.json`, or None if those are T5's T5_SPECIAL_IDS.
    """
    path = directory / GENERATION_CONFIG_FILE
    model_settings = _read_settings(directory / CONFIG_FILE)
    settings = _read_settings(path)
    default_ids = serialize_special_ids(T5_SPECIAL_IDS)
    inherited_keys = [*default_ids, *(() if path.exists() else (*_GREEDY_OPTIONS, *_OTHER_OPTIONS, "bos_token_id"))]
    inherited = {key: model_settings[key] for key in inherited_keys if key in model_settings.keys() - settings.keys()}
    if inherited.items() <= default_ids.items() and "bos_token_id" not in settings:
        return path.read_bytes() if path.exists() else None
    return json.dumps(settings | inherited, indent=2).encode() if inherited else path.read_bytes()


def parse_special_ids(generation_config: bytes | None, row_count: int) -> SpecialIds:
    """Returns the special ids of a model.

    Args:
        generation_config: From `read_generation_config`. An id that it does not set is T5's.
        row_count: The rows of the model's embedding.

    Raises:
        UserError: If an id is not an index into the embedding.
    """
    settings = json.loads(generation_config or "{}")

    def get_ids(key: str, default: tuple[int, ...], max_count: int = 1) -> tuple[int, ...]:
        value = settings.get(key)
        if value is None or value == []:
            return default
        token_ids = value if isinstance(value, list) else [value]
        if not all(type(token) is int and 0 <= token < row_count for token in token_ids):
            raise UserError(f"The model's {key} is {value!r:.60}. Token ids must be from 0 to {row_count - 1}.")
        if len(set(token_ids)) > max_count:
            raise UserError(f"The model's {key} is {value!r:.60}. It must have at most {max_count} distinct ids.")
        return tuple(dict.fromkeys(token_ids))

    eos_ids = get_ids("eos_token_id", T5_SPECIAL_IDS.eos_ids, max_count=256)
    [pad] = get_ids("pad_token_id", (T5_SPECIAL_IDS.pad,))
    start_key = "bos_token_id" if settings.get("decoder_start_token_id") is None else "decoder_start_token_id"
    [decoder_start] = get_ids(start_key, (T5_SPECIAL_IDS.decoder_start,))
    return SpecialIds(pad=pad, eos=eos_ids[0], decoder_start=decoder_start, eos_ids=eos_ids)


def list_unapplied_options(generation_config: bytes | None) -> list[str]:
    """Returns `name=value` for each option in `generation_config` that departs from plain greedy decoding."""
    settings = json.loads(generation_config or "{}")
    names = [name for name, greedy_value in _GREEDY_OPTIONS.items() if settings.get(name) not in (None, greedy_value)]
    return [f"{name}={settings[name]!r:.40}" for name in names]


def _read_settings(path: epath.Path) -> dict[str, Any]:
    return {key: value for key, value in read_json(path).items() if value is not None} if path.exists() else {}
