"""The closed-book models released with Roberts, Raffel and Shazeer (2020), and their training data."""

import dataclasses
import re

_BUCKET = "gs://t5-data/pretrained_models/cbqa/"
_BUCKET_VOCABULARY = "gs://t5-data/vocabs/cc_all.32000/sentencepiece.model"
_HUB_VOCABULARY = "hf://google-t5/t5-small/spiece.model"  # the same vocabulary, without access to Cloud Storage

# Name suffix: (prompt prefix, TFDS dataset, splits). A suffix that ends in "o" held out a tenth of `train`.
_FINETUNING_TASKS = {
    "nq": ("nq", "natural_questions_open", ["train"]),
    "nqo": ("nq", "natural_questions_open", ["train[:79168]"]),
    "wq": ("wq", "web_questions", ["train"]),
    "wqo": ("wq", "web_questions", ["train[:3417]"]),
    "tqa": ("trivia_qa", "trivia_qa", ["train", "validation"]),
    "tqao": ("trivia_qa", "trivia_qa", ["train[:78785]"]),
}
_SIZE = "(?P<size>small|base|large|3b|11b|xl|xxl)"
_TASK = f"(?P<task>{'|'.join(_FINETUNING_TASKS)})"
_HUB_NAME = re.compile(rf"(?:models--google--)?(?P<name>t5-{_SIZE}-ssm(?:-{_TASK})?)(?:@.+)?")
_BUCKET_NAME = re.compile(rf"(?P<name>(?:t5\.1\.1\.)?{_SIZE}_ssm(?:_{_TASK})?)")
_CHECKPOINT_SUBPATH = re.compile(
    r"(/snapshots/[0-9a-f]{40})?(/(model\.ckpt-\d+[^/]*|checkpoint_\d+|[^/]+\.(safetensors|msgpack|bin|json)))?$"
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Release:
    """A released model, with the settings that its files do not record.

    Attributes:
        name: Its hub name, or its directory in Google's bucket.
        prompt: The input template that it was fine-tuned with.
        dtype: The recommended type of its weights in memory.
        vocabulary: The location of its SentencePiece file.
        trained_on: Its training data, as (TFDS dataset without config or version, split expression) pairs.
    """

    name: str
    prompt: str
    dtype: str
    vocabulary: str
    trained_on: tuple[tuple[str, str], ...]


def find_release(source: str) -> Release | None:
    """Identifies a release by name alone, so a copy matches if its directory has the original name.

    Args:
        source: A hub name, or the path of a model's directory or of a checkpoint in it.

    Returns:
        The release, or None.
    """
    directory_name = _CHECKPOINT_SUBPATH.sub("", source.rstrip("/")).rpartition("/")[2]
    hub_match = _HUB_NAME.fullmatch(directory_name)
    match = hub_match or _BUCKET_NAME.fullmatch(directory_name)
    if match is None:
        return None
    prefix, dataset, splits = _FINETUNING_TASKS.get(match["task"], ("", "", []))
    return Release(
        name=f"google/{match['name']}" if hub_match else _BUCKET + match["name"],
        prompt=f"{prefix} question: {{question}}" if prefix else "{question}",
        dtype="bfloat16" if match["size"] in ("11b", "xxl") else "float32",
        vocabulary=_HUB_VOCABULARY if hub_match else _BUCKET_VOCABULARY,
        trained_on=tuple((dataset, split) for split in splits),
    )
