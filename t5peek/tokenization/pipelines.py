"""Converts a model's tokenizer files to the pipeline that transformers 5 builds from them.

A pipeline is the content of a `tokenizer.json`. transformers does not use that file unchanged: `tokenizer_class`
selects the components, and three other files can add tokens.
"""

import base64
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from t5peek.common.errors import UserError
from t5peek.tokenization.sentencepiece_tokenizer import SENTINEL_COUNT, parse_model_proto
from t5peek.tokenization.tokenizer import (
    ADDED_TOKENS_FILE,
    BPE_MERGES_FILE,
    BPE_VOCABULARY_FILE,
    PIPELINE_FILE,
    SENTENCEPIECE_FILE,
    SPECIAL_TOKENS_FILE,
    TOKENIZER_CONFIG_FILE,
)

Json = dict[str, Any]
Files = Mapping[str, bytes]

T5_CLASS = "T5Tokenizer"
BYTE_CLASS = "ByT5Tokenizer"
GENERIC_CLASS = "PreTrainedTokenizerFast"
BYTE_OFFSET = 3  # ByT5's id of byte 0

_BYTE_SENTINEL_COUNT = 125
_MAX_SENTINELS = 100_000
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_T5_TOKENS = {"eos_token": "</s>", "unk_token": "<unk>", "pad_token": "<pad>"}
_ROBERTA_TOKENS = _T5_TOKENS | {"bos_token": "<s>", "sep_token": "</s>", "cls_token": "<s>", "mask_token": "<mask>"}
_GPT2_TOKENS = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
METASPACE = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}


class Pipeline(NamedTuple):
    """A tokenizer's complete definition.

    Attributes:
        content: The parsed `tokenizer.json`.
        ids_by_piece: The id of each token, with the added tokens.
        settings: The content of `tokenizer_config.json`, with the defaults of its class.
    """

    content: Json
    ids_by_piece: dict[str, int]
    settings: Json

    def get_named_id(self, name: str) -> int | None:
        """Returns the id of the special token `name`, such as "pad_token", or None if there is none."""
        return self.ids_by_piece.get(_get_text(self.settings.get(name)))


def build_pipeline(files: Files, *, row_count: int | None, rebuilds: bool) -> Pipeline:
    """Builds a pipeline as `AutoTokenizer` does, without padding, truncation or dropout.

    Args:
        files: The content of the tokenizer's files, by name. `tokenizer_config.json` must have a `tokenizer_class`.
        row_count: The rows of the model's embedding. An added token or a sentinel that has no row is omitted.
        rebuilds: Whether the class `T5Tokenizer` replaces the components of a `tokenizer.json` with its own.

    Returns:
        The pipeline.

    Raises:
        UserError: If the class or a setting is not supported.
    """
    settings = json.loads(files[TOKENIZER_CONFIG_FILE])
    if not settings.get("extra_special_tokens"):  # its name before transformers 5
        settings["extra_special_tokens"] = settings.pop("additional_special_tokens", None)
    if "added_tokens_decoder" not in settings:
        settings |= json.loads(files.get(SPECIAL_TOKENS_FILE, "{}"))
    if settings.get("split_special_tokens"):
        raise UserError(f"split_special_tokens in {TOKENIZER_CONFIG_FILE} is not supported.")
    stored = json.loads(files[PIPELINE_FILE]) if PIPELINE_FILE in files else None
    class_name = settings["tokenizer_class"].removesuffix("Fast")
    build, default_tokens = _TOKENIZER_CLASSES.get(class_name, (None, {}))
    settings = default_tokens | settings

    is_rebuilt = stored and rebuilds and build is _build_unigram and isinstance(stored["model"]["vocab"], list)
    if stored and not is_rebuilt and (build or not settings.get("auto_map")):
        content = stored
    elif build:
        content = build(files, settings, stored)
    else:
        raise UserError(
            f"The tokenizer class {class_name} is not supported, only {', '.join(_TOKENIZER_CLASSES)} and a "
            f"{PIPELINE_FILE} that needs no custom code."
        )
    tokens = _list_added_tokens(files, settings, stored)
    ids_by_piece = _assign_ids(content, tokens, row_count)
    if "template" in content:
        content["post_processor"] = _build_post_processor(content.pop("template"), ids_by_piece)
    if "dropout" in content["model"]:
        content["model"]["dropout"] = None
    return Pipeline({"version": "1.0"} | content | {"padding": None, "truncation": None}, ids_by_piece, settings)


def _build_unigram(files: Files, settings: Json, stored: Json | None) -> Json:
    sentinels = _list_sentinels(settings, SENTINEL_COUNT)
    if stored:
        pieces = stored["model"]["vocab"]
        unknown_id = stored["model"]["unk_id"]
        normalizer = stored.get("normalizer") or {}
        charsmaps = [step.get("precompiled_charsmap") for step in normalizer.get("normalizers", [normalizer])]
        charsmap = next(filter(None, charsmaps), None)
        control_pieces = []
    else:
        proto = parse_model_proto(_get_file(files, SENTENCEPIECE_FILE))
        pieces = [(piece.piece, piece.score) for piece in proto.pieces] + [(text, 0.0) for text in sentinels[::-1]]
        unknown_id = proto.trainer_spec.unk_id
        charsmap = base64.b64encode(proto.normalizer_spec.precompiled_charsmap).decode()
        control_pieces = [piece.piece for piece in proto.pieces if piece.type == piece.CONTROL]
    settings.setdefault("additional_special_tokens", control_pieces + sentinels)
    return {
        "model": {"type": "Unigram", "vocab": pieces, "unk_id": unknown_id, "byte_fallback": False},
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": charsmap} if charsmap else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, METASPACE]},
        "decoder": METASPACE,
        "template": [None, _get_text(settings["eos_token"])],
    }


def _build_bytes(files: Files, settings: Json, stored: Json | None) -> Json:
    """ByT5 is a BPE model without merges, in which every character falls back to its bytes."""
    settings.setdefault("additional_special_tokens", _list_sentinels(settings, _BYTE_SENTINEL_COUNT))
    pieces = []
    for name in ("pad_token", "eos_token", "unk_token"):
        if isinstance(settings[name], str):
            settings[name] = {"content": settings[name], "lstrip": True, "rstrip": True}
        pieces.append(_get_text(settings[name]))
    pieces += [f"<0x{byte:02X}>" for byte in range(256)]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    return {
        "model": {"type": "BPE", "vocab": vocabulary, "merges": [], "byte_fallback": True},
        "template": [None, _get_text(settings["eos_token"])],
    }


def _build_byte_level_bpe(files: Files, settings: Json, stored: Json | None) -> Json:
    lines = _get_file(files, BPE_MERGES_FILE).decode().splitlines()
    merges = [line.split(" ") for line in lines if line and not line.startswith("#version")]
    add_prefix_space = bool(settings.get("add_prefix_space"))
    byte_level = {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": True}
    if "cls_token" in settings:
        template = [settings["cls_token"], None, settings["sep_token"]]
    else:
        template = [settings["bos_token"], None] if settings.get("add_bos_token") else [None]
        template += [settings["eos_token"]] if settings.get("add_eos_token") else []
    return {
        "model": {"type": "BPE", "vocab": json.loads(_get_file(files, BPE_VOCABULARY_FILE)), "merges": merges},
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "template": [token and _get_text(token) for token in template],
    }


# By `tokenizer_class`: the builder, and the default special tokens. A builder returns a pipeline whose "template"
# lists the tokens that surround a text, with None for the text. Any other class needs a `tokenizer.json`.
_TOKENIZER_CLASSES: dict[str, tuple[Callable[[Files, Json, Json | None], Json], Json]] = {
    T5_CLASS: (_build_unigram, _T5_TOKENS),
    "MT5Tokenizer": (_build_unigram, _T5_TOKENS),
    BYTE_CLASS: (_build_bytes, _T5_TOKENS),
    "RobertaTokenizer": (_build_byte_level_bpe, _ROBERTA_TOKENS),
    "BartTokenizer": (_build_byte_level_bpe, _ROBERTA_TOKENS),
    "GPT2Tokenizer": (_build_byte_level_bpe, _GPT2_TOKENS),
}


def _get_file(files: Files, name: str) -> bytes:
    if name not in files:
        raise UserError(f"The tokenizer has neither {PIPELINE_FILE} nor {name}. Save it again with save_pretrained.")
    return files[name]


def _get_text(token: Any) -> str:
    """Returns the text of `token`, which is stored as a string or as a record with its matching rules."""
    return token["content"] if isinstance(token, dict) else token


def _list_sentinels(settings: Json, default_count: int) -> list[str]:
    count = settings.get("extra_ids", default_count)
    if count > _MAX_SENTINELS:
        raise UserError(f"extra_ids in {TOKENIZER_CONFIG_FILE} is {count:,}, and the limit is {_MAX_SENTINELS:,}.")
    return [f"<extra_id_{index}>" for index in range(count)]


def _list_added_tokens(files: Files, settings: Json, stored: Json | None) -> list[Json]:
    """Returns the tokens that are matched in the text before it is split, in the order in which they receive ids."""
    extra_tokens = settings.get("extra_special_tokens") or []
    if isinstance(extra_tokens, dict):
        extra_tokens = [*extra_tokens.values(), *(settings.get("additional_special_tokens") or [])]
    named_tokens = [settings[name] for name in _NAMED_TOKENS if settings.get(name)]
    special_tokens = [*named_tokens, *(extra_tokens or settings.get("additional_special_tokens") or [])]
    special_texts = set(map(_get_text, [*named_tokens, *extra_tokens]))

    tokens_by_id = {}
    if "added_tokens_decoder" not in settings:
        for text, token_id in json.loads(files.get(ADDED_TOKENS_FILE, "{}")).items():
            tokens_by_id[token_id] = {"content": text, "special": text in special_texts}
    tokens_by_id |= {token["id"]: token for token in (stored or {}).get("added_tokens", [])}
    tokens_by_id |= {int(key): token for key, token in settings.get("added_tokens_decoder", {}).items()}

    tokens = {token["content"]: token for _, token in sorted(tokens_by_id.items())}
    for token in special_tokens:
        rules = token if isinstance(token, dict) else {"content": token}
        tokens.setdefault(rules["content"], rules | {"special": True})
    for text in map(_get_text, named_tokens):
        tokens[text] = tokens[text] | {"special": True}
    return [
        {"content": text, "normalized": token.get("normalized", not token.get("special"))}
        | {rule: token.get(rule, False) for rule in ("special", "single_word", "lstrip", "rstrip")}
        for text, token in tokens.items()
    ]


def _assign_ids(content: Json, added_tokens: list[Json], row_count: int | None) -> dict[str, int]:
    """Sets the added tokens of `content`, and returns the id of every token."""
    vocabulary = content["model"]["vocab"]
    if isinstance(vocabulary, list):
        # T5Tokenizer appends 100 sentinels by default, also for a model that has no rows for them.
        while row_count and len(vocabulary) > row_count and vocabulary[-1][0].startswith("<extra_id_"):
            vocabulary.pop()
        ids_by_piece = {piece: index for index, (piece, _) in enumerate(vocabulary)}
    else:
        ids_by_piece = dict(vocabulary)
    next_id = len(vocabulary)
    for token in added_tokens:
        if token["content"] not in ids_by_piece and (row_count is None or next_id < row_count):
            ids_by_piece[token["content"]] = next_id
            next_id += 1
    retained_tokens = [token for token in added_tokens if token["content"] in ids_by_piece]
    content["added_tokens"] = [token | {"id": ids_by_piece[token["content"]]} for token in retained_tokens]
    return ids_by_piece


def _build_post_processor(template: list[str | None], ids_by_piece: Mapping[str, int]) -> Json:
    def build_sequence(sequence_id: str) -> list[Json]:
        return [
            {"SpecialToken" if text else "Sequence": {"id": text or sequence_id, "type_id": 0}} for text in template
        ]

    return {
        "type": "TemplateProcessing",
        "single": build_sequence("A"),
        "pair": build_sequence("A") + build_sequence("B"),
        "special_tokens": {
            text: {"id": text, "ids": [ids_by_piece[text]], "tokens": [text]} for text in template if text
        },
    }
