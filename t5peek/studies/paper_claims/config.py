"""The macros of `python -m t5peek.batch`, and the studies that it can run."""

from typing import Literal, Self

from pydantic import Field, model_validator

from t5peek.cli.options import LoadingOptions, MatchingOptions, OutputOptions, SpacyPipeline, SplitOptions
from t5peek.cli.spec import CommandSpec
from t5peek.common.constants import DEFAULT_MODEL, DEMO_TASK
from t5peek.common.errors import UserError
from t5peek.common.settings import Items
from t5peek.evaluation.settings import LossSettings, OnlyKnown
from t5peek.studies.causal_tracing.config import COMMAND as TRACE
from t5peek.studies.finetuning.config import COMMAND as FINETUNE
from t5peek.studies.gradient_maps.config import COMMAND as GRADIENTS
from t5peek.studies.noise_injection.config import COMMAND as NOISE
from t5peek.studies.pruning.config import COMMAND as PRUNE
from t5peek.studies.unit_importance.config import COMMAND as IMPORTANCE

# Each study's command and gin file.
STUDIES = {
    "gradients": (GRADIENTS, "gradients.gin"),
    "noise": (NOISE, "noise.gin"),
    "importance": (IMPORTANCE, "types.gin"),
    "lif": (PRUNE, "compare_lif.gin"),
    "mif": (PRUNE, "compare_mif.gin"),
    "transfer": (PRUNE, "transfer.gin"),
    "roles": (PRUNE, "roles.gin"),
    "neurons": (PRUNE, "neurons.gin"),
    "compress": (PRUNE, "compress.gin"),
    "trace": (TRACE, "trace.gin"),
    "finetune": (FINETUNE, "finetune.gin"),
}


class BatchOptions(OutputOptions, LossSettings, MatchingOptions, SplitOptions, LoadingOptions):
    """The macros of `python -m t5peek.batch`. Each study receives those that its own command has."""

    models: Items[str] = Field(
        (DEFAULT_MODEL,), min_length=1, description="Hub names, directories, checkpoint paths or gs:// paths."
    )
    tasks: Items[str] = Field((DEMO_TASK,), min_length=1, description="Names of seqio Tasks, or question files.")
    paired: bool = Field(
        False, description="Run the first model on the first task and so on, instead of every model on every task."
    )
    studies: Items[Literal[*STUDIES]] = Field(  # type: ignore[valid-type]
        tuple(STUDIES),
        min_length=1,
        description="The studies to run for each model and task. A macro such as noise/LIMIT applies to one of them.",
    )
    only_known: OnlyKnown = False
    spacy: SpacyPipeline = None

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        if self.paired and len(self.models) != len(self.tasks):
            counts = f"{len(self.models)} and {len(self.tasks)}"
            raise UserError(f"With PAIRED, give a task for each model; there are {counts}.")
        return self


COMMAND = CommandSpec(
    name="batch",
    description="Run the paper's studies on a list of models and tasks, and test its claims on each.",
    options=BatchOptions,
    executor="t5peek.studies.paper_claims.sweep:execute_sweep",
    scopes={study: spec.options for study, (spec, _) in STUDIES.items()},
)
