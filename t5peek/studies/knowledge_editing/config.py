"""The settings of `studies.edit_facts`, and the macros of its command."""

from typing import Literal

from pydantic import Field

from t5peek.cli.options import Limit, ModelOptions, OptionalPath, OptionalPaths, OutputOptions, TextField
from t5peek.cli.spec import CommandSpec
from t5peek.common.constants import ModelFormat
from t5peek.common.settings import Settings, UniqueItems

EditMethod = Literal["neurons", "memit", "finetune"]


class EditSettings(Settings):
    """The keywords of `studies.edit_facts`."""

    methods: UniqueItems[EditMethod] = Field(
        ("neurons",), min_length=1, description="The methods to compare. The first one gives the edited model."
    )
    layer: int | None = Field(
        None,
        ge=0,
        description="The encoder layer to edit. None: that of the model's earlier edits, else the one in the last "
        "third of the encoder that best separates the built-in relations.",
    )
    remove: UniqueItems[int] = Field((), description="The ids, in the model's edit log, of earlier edits to take out.")
    skip_invalid: bool = Field(False, description="Leave out invalid edits with a warning, instead of stopping.")
    erased_answer: str = Field("unknown", description="What the model answers for an erased fact.")
    threshold: float = Field(
        0.34,
        ge=0.1,
        le=0.9,
        description="For neurons, the gate score above which an edit applies. A lower one reaches more paraphrases, "
        "and more of the subject's other facts.",
    )
    max_steps: int = Field(40, ge=1, le=1000, description="The most gradient steps for one edit.")
    memit_layers: int = Field(3, ge=1, description="The number of layers, up to the edited one, that memit updates.")
    memit_weight: float = Field(
        3000.0, ge=0, description="For memit, the number of edited tokens that the general text weighs as much as."
    )
    finetune_limit: float = Field(
        0.2, ge=0, description="For finetune, the most that a weight changes, over its matrix's root mean square."
    )
    corpus: OptionalPaths = Field(
        None, description="Files of general text whose states edits must leave alone, besides the built-in questions."
    )
    text_field: TextField = "text"
    corpus_tokens: int = Field(
        50_000, ge=1, le=10_000_000, description="The number of tokens that are read from the start of the corpus."
    )


class _EditFileOptions(Settings):
    edits: OptionalPath = Field(
        None,
        description="A file with the columns question, subject and new_answer, or in zsRE's or CounterFact's layout. "
        "None: a few built-in edits, or none with REMOVE.",
    )
    limit: Limit = Field(None, description="Use only the first N edits. None: all.")
    format: ModelFormat = Field(
        "orbax", description="orbax widens only the edited layer. huggingface widens every layer, with zeros."
    )


class EditOptions(OutputOptions, EditSettings, _EditFileOptions, ModelOptions):
    """The macros of `python -m t5peek.edit`."""


COMMAND = CommandSpec(
    name="edit",
    description="Change or erase facts, and write the edited model, which then loads from OUTPUT_DIR.",
    options=EditOptions,
    implementation="t5peek.studies.knowledge_editing.command:EditCommand",
)
