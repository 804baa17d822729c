"""The options that several commands share, and the markers that say how an option enters a run's identity.

An option without a marker is stored in the identity as it is.
"""

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import Field

from t5peek.common.constants import DEFAULT_MODEL, DEMO_TASK, Tokenization
from t5peek.common.settings import Items, Settings
from t5peek.evaluation.settings import EvaluationSettings
from t5peek.tokenization.limits import DEFAULT_MAX_INPUT_TOKENS, INPUT_TOKENS_CEILING

Macros = dict[str, Any]  # values, by macro name


@dataclasses.dataclass(frozen=True)
class Placement:
    """Marks an option that says where a run executes. It is omitted from the identity, and None in `config.gin`."""


@dataclasses.dataclass(frozen=True)
class ResolvedInput:
    """Marks an option that selects an input. The identity has that input's digest instead of the option's value."""


@dataclasses.dataclass(frozen=True)
class InputPath(ResolvedInput):
    """Marks a `ResolvedInput` that is a path or a list of paths. `config.gin` has the absolute paths.

    Attributes:
        may_be_task: A value that is a seqio Task's name stays unchanged, even if a file has that name.
        has_labels: A value may be written as `label=path`.
    """

    may_be_task: bool = False
    has_labels: bool = False


# A subclass that redeclares a field replaces its markers too, so it should use the same type.
OptionalInput = Annotated[str | None, ResolvedInput()]
OptionalPath = Annotated[str | None, InputPath()]
OptionalPaths = Annotated[Items[str] | None, InputPath()]
OptionalTask = Annotated[str | None, InputPath(may_be_task=True)]
ColumnNames = Annotated[Items[str] | None, ResolvedInput()]
Limit = Annotated[int | None, Field(ge=1)]

SpacyPipeline = Annotated[
    OptionalPath, Field(description="A spaCy pipeline's name or directory. None: en_core_web_sm, where one is needed.")
]
TextField = Annotated[str, Field(description="The field of a JSONL corpus record that holds its text.")]
MapPaths = Annotated[
    Items[str],
    InputPath(has_labels=True),
    Field(description="Directories of importance runs, or their importance.csv files, to compare with."),
]


class OutputOptions(Settings):
    """For every command."""

    output_dir: Annotated[str | None, Placement()] = Field(
        None, description="The run directory, local or gs://. None: a directory under runs/ named from the settings."
    )


class LoadingOptions(Settings):
    """How a model is loaded."""

    vocabulary: OptionalPath = Field(
        None, description="A tokenizer's file or directory. None: the checkpoint's own, or the released model's."
    )
    tokenization: Annotated[Tokenization | None, ResolvedInput()] = Field(
        None, description="The library whose token ids are used. None: the one that the checkpoint was trained with."
    )
    prompt: OptionalInput = Field(
        None,
        description="The input template, with columns in braces. None: a released model's prefix, else {question}.",
    )
    max_input_tokens: Annotated[int, ResolvedInput()] = Field(
        DEFAULT_MAX_INPUT_TOKENS,
        ge=1,
        le=INPUT_TOKENS_CEILING,
        description="A longer input, with its prompt, is rejected. Memory grows with the square of the length.",
    )
    dtype: OptionalInput = Field(None, description="float32 or bfloat16. None: a released model's own, else float32.")
    model_parallel: Annotated[int | None, Placement()] = Field(
        None, ge=1, description="The number of devices that share one copy of the weights. None: the fewest that fit."
    )


class _ModelSourceOptions(Settings):
    model: Annotated[str, ResolvedInput()] = Field(
        DEFAULT_MODEL, description="A hub name, a directory, a checkpoint path or a gs:// path."
    )


# The fields of the last base class are listed first.
class ModelOptions(LoadingOptions, _ModelSourceOptions):
    """For commands that run a model. Redeclare `model` as an `OptionalInput` if it may be None."""


class SplitOptions(Settings):
    """Which of a task's questions are used, and which of a file's columns."""

    columns: ColumnNames = Field(
        None, description="The columns of question files, as in question=input,answer=output. None: by their names."
    )
    split: OptionalInput = Field(None, description="The Task's split. None: its test split.")
    limit: Limit = Field(None, description="Use only the first N questions. None: all.")


class MatchingOptions(Settings):
    """How predictions are compared with answers."""

    answer_matching: Literal["squad", "triviaqa"] | None = Field(
        None, description="How answers are normalised. None: as the Task does, else squad."
    )


class _TaskOptions(Settings):
    task: Annotated[str, InputPath(may_be_task=True)] = Field(
        DEMO_TASK, description="A seqio Task's name, or a question file."
    )


class QuestionOptions(MatchingOptions, SplitOptions, _TaskOptions):
    """For commands that read questions. Redeclare `task` as an `OptionalTask` if it may be None."""


class CommonOptions(OutputOptions, EvaluationSettings, QuestionOptions, ModelOptions):
    """For commands that evaluate a model on questions."""


class ScoringOptions(Settings):
    """For commands that can compute importance scores on other questions than those of `task`."""

    score_task: OptionalTask = Field(
        None, description="The questions that scores and refits are computed on. None: TASK."
    )
    score_split: OptionalInput = Field(
        None, description="The split of the scoring questions. None: SCORE_TASK's test split, or SPLIT without it."
    )
    score_limit: Limit = Field(None, description="Use only the first N scoring questions. None: LIMIT.")


class RelationOptions(Settings):
    """For commands that read relations. `limit` is not included, because some share it with their questions."""

    patterns: OptionalPath = Field(
        None, description="A directory with a file of paraphrases for each relation. None: the built-in ones."
    )
    facts: OptionalPath = Field(
        None, description="A directory with a file of subjects and objects for each relation. None: the built-in ones."
    )
    relations: Items[str] | None = Field(
        None, description="Evaluate only these relations. None: all that both directories have."
    )


FactLimit = Annotated[Limit, Field(description="Use only the first N facts of each relation. None: all.")]


def to_macros(options: Settings) -> Macros:
    """Returns the values of `options` by macro name."""
    return {name.upper(): getattr(options, name) for name in type(options).model_fields}


def find_markers[M](options: Settings, marker_class: type[M]) -> dict[str, M]:
    """Returns the markers of type `marker_class` on the fields of `options`, by macro name."""
    return {
        name.upper(): marker
        for name, field in type(options).model_fields.items()
        for marker in field.metadata
        if isinstance(marker, marker_class)
    }
