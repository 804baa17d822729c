"""The macros of `python -m t5peek.export`."""

from pydantic import Field

from t5peek.cli.options import (
    ColumnNames,
    Limit,
    LoadingOptions,
    OptionalInput,
    OptionalPath,
    OptionalTask,
    OutputOptions,
    SplitOptions,
)
from t5peek.cli.spec import CommandSpec
from t5peek.common.constants import ModelFormat
from t5peek.common.settings import Settings
from t5peek.evaluation.settings import MetricSettings


class _SourceOptions(Settings):
    run: OptionalPath = Field(None, description="The directory of a finished prune run. It must be set.")
    method: str | None = Field(None, description="One of that run's curves. None: the first that is not random.")
    round: int | None = Field(
        None,
        ge=0,
        description="The round of that curve. None: the most pruned one that meets the run's STOP_BELOW and retains "
        "half of the known answers, or of a graded metric.",
    )
    format: ModelFormat = Field(
        "orbax", description="orbax omits the pruned units. huggingface keeps the original shapes, with zeros."
    )
    model: OptionalInput = Field(None, description="The original model, if it has moved. None: the run's.")
    task: OptionalTask = Field(
        None, description="The questions on which the exported model is timed and compared. None: the run's."
    )


class ExportOptions(OutputOptions, MetricSettings, LoadingOptions, SplitOptions, _SourceOptions):
    """The macros of `python -m t5peek.export`."""

    split: OptionalInput = Field(None, description="The Task's split. None: the run's, or with TASK its test split.")
    columns: ColumnNames = Field(
        None, description="The question file's columns. None: the run's, or with TASK by their names."
    )
    limit: Limit = Field(200, description="Compare on only the first N questions. None: all.")
    vocabulary: OptionalPath = Field(None, description="A tokenizer's file or directory. None: the run's.")
    prompt: OptionalInput = Field(None, description="The template for questions from a file. None: the run's.")
    dtype: OptionalInput = Field(None, description="float32 or bfloat16. None: the run's.")


COMMAND = CommandSpec(
    name="export",
    description="Write a round of a pruning run as a smaller model, which then loads from OUTPUT_DIR.",
    options=ExportOptions,
    implementation="t5peek.studies.exporting.command:ExportCommand",
)
