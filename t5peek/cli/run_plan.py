"""The stages of a run that write nothing: resolving its options, reading its inputs and computing its identity."""

import concurrent.futures
import dataclasses
import pkgutil
import threading

import jax

from t5peek.cli.command import Command
from t5peek.cli.gin_config import Configuration
from t5peek.cli.inputs import Inputs, plan_inputs, read_inputs, resolve_paths
from t5peek.cli.locations import restore_original_defaults
from t5peek.cli.options import InputPath, Macros, Placement, ResolvedInput, find_markers
from t5peek.common.arguments import use_macro_names
from t5peek.common.multihost import synchronize_errors
from t5peek.engine.loading import ModelPlan
from t5peek.engine.model import Model
from t5peek.evaluation.coverage import check_coverage
from t5peek.evaluation.settings import DecodingSettings
from t5peek.evaluation.task_defaults import resolve_settings
from t5peek.runs.identity import Identity
from t5peek.tokenization.limits import DEFAULT_MAX_ANSWER_TOKENS

ModelCache = dict[tuple, Model]  # holds the model that was loaded last, for the next run in the same process

# The questions decide these if they are None. The identity and `summary.json` have the values that were used.
_TASK_DEPENDENT_MACROS = ("METRICS", "MAX_ANSWER_TOKENS")


class RunPlan:
    """Creates a configuration's `Command`. Every host then calls `read_inputs` and `check_inputs`, in that order.

    Attributes:
        command: The study's command.
        macros: Its resolved settings.
        inputs: Empty until `read_inputs`.
        identity: Has the settings at first. `read_inputs` and `check_inputs` add the inputs' entries.
    """

    def __init__(self, configuration: Configuration) -> None:
        configuration = restore_original_defaults(configuration)
        with synchronize_errors():
            self.command: Command = pkgutil.resolve_name(configuration.spec.implementation)(configuration.options)
        self.macros = self.command.get_macros()
        self.inputs = Inputs(None)
        omitted_names = {
            *find_markers(self.command.options, Placement),
            *find_markers(self.command.options, ResolvedInput),
            *(name for name in _TASK_DEPENDENT_MACROS if self.macros.get(name) is None),
        }
        self.identity: Identity = {
            "command": configuration.spec.name,
            **{name: value for name, value in self.macros.items() if name not in omitted_names},
            "extra_gin_statements": list(configuration.extra_statements),
        }
        self._pending_model: concurrent.futures.Future[Model] | None = None

    def read_inputs(self, *, preload_weights: bool = False) -> None:
        """Reads the model plan and the questions. With `preload_weights`, a thread loads the weights meanwhile."""
        command = self.command
        needs_answers = command.needs_answers
        if isinstance(command.options, DecodingSettings) and not command.trains:
            needs_answers &= command.options.needs_answers
        plan, specs = plan_inputs(
            self.macros, command.list_question_sources(), needs_answers=needs_answers, trains=command.trains
        )
        if plan and preload_weights and jax.process_count() == 1:  # collectives must not run in two threads
            self._pending_model = _load_in_background(plan)
        with synchronize_errors():
            self.inputs = read_inputs(
                self.macros, plan, specs, needs_answers=needs_answers, evaluates=command.evaluates
            )
            if isinstance(command.options, DecodingSettings):
                self._resolve_options(needs_answers=needs_answers)
            self.identity |= self.get_task_macros() | self.inputs.compute_identity(self.macros)

    def get_task_macros(self) -> Macros:
        """Returns the values in use of the macros whose defaults depend on the questions."""
        return {name: value for name, value in self.command.get_macros().items() if name in _TASK_DEPENDENT_MACROS}

    def _resolve_options(self, *, needs_answers: bool) -> None:
        """Fits the command's options to the questions, and checks how much of those the model can represent."""
        command, inputs = self.command, self.inputs
        if inputs.optional_questions is None:
            answer_limit = command.options.max_answer_tokens or DEFAULT_MAX_ANSWER_TOKENS
            command.options = command.options.replace_values(max_answer_tokens=answer_limit)
            return
        text = inputs.plan.text
        scoring_questions = None if command.trains else inputs.secondary_questions
        command.options = resolve_settings(command.options, text, inputs.questions, scoring_questions)
        coverages = [
            check_coverage(text, questions, command.options, needs_answers=needs_answers)
            for questions in filter(None, (inputs.questions, inputs.secondary_questions))
        ]
        self.inputs = dataclasses.replace(inputs, coverage=coverages[0])

    def check_inputs(self) -> None:
        """Makes the command's own checks. Call it inside `synchronize_errors`."""
        self.identity |= self.command.check_inputs(self.inputs)

    def get_reproducible_macros(self) -> Macros:
        """Returns macros that select the same inputs later, from any working directory and on any devices."""
        macros = self.macros | dict.fromkeys(find_markers(self.command.options, Placement))
        for name, marker in find_markers(self.command.options, InputPath).items():
            macros[name] = resolve_paths(macros[name], marker)
        if plan := self.inputs.optional_plan:
            macros |= {"MODEL": plan.checkpoint.source, "DTYPE": plan.dtype}
        return macros

    def load_model(self, model_cache: ModelCache) -> Model | None:
        """Returns the run's model, if it has one: the preloaded one, that in `model_cache`, or a newly loaded one."""
        plan = self.inputs.optional_plan
        if plan is None:
            return None
        if self._pending_model:
            return self._pending_model.result()
        text_key = plan.text.prompt, plan.text.max_input_tokens, self.identity["vocabulary_digest"]
        key = plan.checkpoint.identity, plan.dtype, text_key, plan.mesh
        if key not in model_cache:
            model_cache.clear()
            model_cache[key] = plan.load()
        return model_cache[key]


def _load_in_background(plan: ModelPlan) -> concurrent.futures.Future[Model]:
    future: concurrent.futures.Future[Model] = concurrent.futures.Future()

    @use_macro_names()
    def load_model() -> None:
        try:
            future.set_result(plan.load())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=load_model, daemon=True).start()  # an executor would delay the exit after an error
    return future
