"""The settings of `studies.amnesic`, and the macros of its command."""

from typing import Literal, Self

from pydantic import Field, model_validator

from t5peek.cli.options import CommonOptions, Limit, OptionalInput, OptionalPaths, OptionalTask, SpacyPipeline
from t5peek.cli.spec import CommandSpec
from t5peek.common.arguments import spell_setting
from t5peek.common.constants import DEFAULT_MODEL
from t5peek.common.errors import UserError
from t5peek.common.settings import Items, UniqueItems
from t5peek.evaluation.settings import EvaluationSettings

DEFAULT_SENTENCE_MODEL = "google-t5/t5-base"
LAST_LAYER = "decoder/final"
MODES = ("masked", "unmasked")


class AmnesicSettings(EvaluationSettings):
    """The keywords of `studies.amnesic`."""

    modes: UniqueItems[Literal["masked", "unmasked"]] | None = Field(
        None,
        min_length=1,
        description="masked: the model fills in a word that a sentinel replaces. unmasked: it copies the sentence. "
        "None: each mode in which the model is accurate enough for a verdict.",
    )
    methods: UniqueItems[Literal["inlp", "leace"]] = Field(
        ("inlp", "leace"), min_length=1, description="The erasers. The grid of layers uses only the first."
    )
    layer: str = Field(
        LAST_LAYER,
        description="Where word properties are erased. encoder/3 is the residual stream as it leaves that layer, and "
        "encoder/final the output of the stack's norm; the decoder's names are alike.",
    )
    grid_layers: UniqueItems[str] | None = Field(
        None,
        description="The layers of the grid that erases at one layer and probes at each later one. An empty list skips "
        "it. None: the first, middle and final states of the stack in which word properties are erased.",
    )
    words: int = Field(
        20_000, ge=20, le=10_000_000, description="The maximum number of words that are drawn from each treebank."
    )
    selectivity_steps: int = Field(
        100, ge=0, le=1_000_000, description="The number of tuning steps in the selectivity control. 0 skips it."
    )
    question_layer: str = Field("encoder/final", description="The encoder layer at which the answer type is erased.")
    spacy: SpacyPipeline = None

    @model_validator(mode="after")
    def _check_question_layer(self) -> Self:
        if self.question_layer.partition("/")[0] != "encoder":
            name = spell_setting("question_layer")
            raise UserError(f"{name} must be in the encoder, as in encoder/final or encoder/3.")
        return self


class AmnesicOptions(AmnesicSettings, CommonOptions):
    """The macros of `python -m t5peek.amnesic`."""

    model: OptionalInput = Field(  # type: ignore[assignment]
        None,
        description="A hub name, a directory, a checkpoint path or a gs:// path. "
        f"None: {DEFAULT_SENTENCE_MODEL}, or {DEFAULT_MODEL} if TASK is set and SENTENCES is not.",
    )
    task: OptionalTask = Field(  # type: ignore[assignment]
        None,
        description="A seqio Task's name or a question file, whose answer type is erased during generation. None: the "
        "built-in questions if MODEL is set and SENTENCES is not, else no questions.",
    )
    limit: Limit = Field(
        None, description="Use only the first N questions, and the first N sentences of each treebank. None: all."
    )
    sentences: OptionalPaths = Field(
        None,
        description="Files or directories of CoNLL-U, word and label columns, or bracketed trees. None: no sentences "
        "if TASK is set, else the built-in ones.",
    )
    properties: Items[str] | None = Field(
        None,
        description="The word properties to erase, such as pos, fine_pos, dependency, entity, phrase_start or "
        "phrase_end. None: all that the sentences have.",
    )
    grammar: Literal["topical", "independent"] = Field(
        "topical", description="Whether the words of a built-in sentence share a topic or are drawn independently."
    )


COMMAND = CommandSpec(
    name="amnesic",
    description="Erase a property from the model's states, and show whether the model was using it.",
    options=AmnesicOptions,
    implementation="t5peek.studies.amnesic_probing.command:AmnesicCommand",
)
