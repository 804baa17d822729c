"""The records that every format's reader returns."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from etils import epath

from t5peek.checkpoints.tensors import LazyTensor
from t5peek.common.constants import Tokenization
from t5peek.nn.config import T5Config
from t5peek.nn.units import RetainedUnits


class PromptMetadata(NamedTuple):
    """The prompt format and the training data of a model. t5peek saves them with the weights.

    Attributes:
        prompt: The input template, with a `{question}` placeholder, or None if it is unknown.
        prefix: The text that fine-tuning put before every input.
        trained_on: The (TFDS dataset, split) pairs that the model was trained on and must not be evaluated on.
    """

    prompt: str | None = None
    prefix: str = ""
    trained_on: tuple[tuple[str, str], ...] = ()

    def to_json(self) -> dict[str, Any]:
        """Returns the stored form."""
        return {"prompt": self.prompt, "prefix": self.prefix, "trained_on": self.trained_on}

    @classmethod
    def from_json(cls, content: Mapping[str, Any]) -> Self:
        """Returns the metadata whose stored form is `content`."""
        trained_on = tuple((dataset, split) for dataset, split in content["trained_on"])
        return cls(str(content["prompt"]), str(content["prefix"]), trained_on)


@dataclasses.dataclass(frozen=True)
class RawCheckpoint:
    """A checkpoint whose tensors have not been validated against its configuration.

    Attributes:
        path: The path that reopens exactly this step.
        directory: The directory of the configuration and vocabulary files.
        config: The architecture.
        tensors: The tensors by canonical name, or by stored name if they have none. Head axes may still be folded.
        fingerprint_files: Files whose content changes when the weights do.
        retained_units: The units of the pruned sublayers. Only the native format can store pruned sublayers.
        prompt_metadata: None unless t5peek wrote the checkpoint.
        tokenizer_directories: Where to look for a tokenizer, in this order, before `directory`.
        tokenization: The library whose token ids the model was trained with.
    """

    path: epath.Path
    directory: epath.Path
    config: T5Config
    tensors: Mapping[str, LazyTensor]
    fingerprint_files: list[epath.Path]
    retained_units: RetainedUnits = dataclasses.field(default_factory=dict)
    prompt_metadata: PromptMetadata | None = None
    tokenizer_directories: Sequence[epath.Path] = ()
    tokenization: Tokenization = "seqio"
