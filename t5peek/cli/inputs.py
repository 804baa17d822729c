"""Reads the model plan and the questions that a command's options name, with the cheapest checks first."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from t5peek.cli.options import InputPath, Macros
from t5peek.common.errors import UserError
from t5peek.common.hashing import digest_json
from t5peek.common.multihost import synchronize_errors
from t5peek.data import DEMO_TASK, Questions, load_questions
from t5peek.data.head_maps import split_label
from t5peek.data.sources import attach_answer_metrics, is_task_name
from t5peek.engine.loading import ModelPlan, plan_model
from t5peek.evaluation.examples import tokenize_questions
from t5peek.runs.digests import digest_checkpoint
from t5peek.runs.identity import Identity


class QuestionSpec(NamedTuple):
    """The arguments of `load_questions` for one set of questions."""

    source: Any
    split: str | None = None
    limit: int | None = None


@dataclasses.dataclass(frozen=True)
class Inputs:
    """A run's checked inputs.

    Attributes:
        optional_plan: None if the run has no model.
        optional_questions: None if the run has no questions.
        secondary_questions: The questions to score or train on, if they are not the same.
        coverage: Says how many of the questions the vocabulary and the length limit exclude.
    """

    optional_plan: ModelPlan | None
    optional_questions: Questions | None = None
    secondary_questions: Questions | None = None
    coverage: str = ""

    @property
    def plan(self) -> ModelPlan:
        """The model plan, for commands that always have one."""
        assert self.optional_plan is not None
        return self.optional_plan

    @property
    def questions(self) -> Questions:
        """The questions, for commands that always have them."""
        assert self.optional_questions is not None
        return self.optional_questions

    def compute_identity(self, macros: Macros) -> Identity:
        """Returns the identity entries of these inputs, in a run with `macros`."""
        plan = self.optional_plan
        questions = self.optional_questions
        identity = {
            "DTYPE": plan and plan.dtype,
            "PROMPT": plan and plan.text.template,
            "checkpoint_digest": plan and digest_checkpoint(plan.checkpoint),
            "vocabulary_digest": plan and plan.text.tokenizer and plan.text.tokenizer.digest,
            "questions_digest": questions and questions.digest,
            "task_name": questions and Path(questions.name).name,  # a Task determines the metrics
            "scoring_or_training_questions_digest": self.secondary_questions and self.secondary_questions.digest,
        }
        if plan:
            question_sets = filter(None, (questions, self.secondary_questions))
            digests = [question_set.digest_prompt_columns(plan.text) for question_set in question_sets]
            identity["prompt_columns_digest"] = digest_json(digests) if any(digests) else None
        if macros.get("TARGET") == "auto":
            examples = [*(questions or ()), *(self.secondary_questions or ())]
            identity["target_fields_digest"] = digest_json([example.is_target_fixed for example in examples])
        return identity

    def get_report_metadata(self, secondary_label: str) -> dict[str, str]:
        """Returns the report's lines on these inputs, by label. `secondary_label` labels `secondary_questions`."""
        if self.optional_plan is None:
            return {}
        metadata = {"Model": f"{self.plan.checkpoint.source}, in {self.plan.dtype}"}
        if self.optional_questions is None:
            return metadata
        for label, questions in (("Questions", self.questions), (secondary_label, self.secondary_questions)):
            if questions:
                metadata[label] = f"{len(questions):,} from {questions.name}"
        text = self.plan.text
        first_example = self.questions[0]
        if text.tokenizer and first_example.input_ids:
            first_prompt = f"{text.prefix} {text.tokenizer.decode(first_example.input_ids)}".strip()
        else:
            first_prompt = text.fill_prompt(self.questions[:1].list_prompt_values(text)[0])
        return metadata | {
            "Text coverage": self.coverage,
            "Answer matching": self.questions.normalize.__name__.removeprefix("normalize_"),
            "First prompt": first_prompt,
        }


def plan_inputs(
    macros: Macros, specs: list[QuestionSpec], *, needs_answers: bool, trains: bool
) -> tuple[ModelPlan | None, list[QuestionSpec]]:
    """Makes every check that needs neither the weights nor seqio, which takes seconds to import.

    Args:
        macros: The run's macros.
        specs: The run's question sets.
        needs_answers: Whether every question must have an answer.
        trains: Whether the devices must have memory for training.

    Returns:
        The model plan, or None if MODEL is None; and `specs` with each source but a Task's name read into `Questions`.
    """
    if macros["MODEL"] is None:
        return None, []

    def is_file(spec: QuestionSpec) -> bool:
        return isinstance(spec.source, str) and spec.source != DEMO_TASK and not is_task_name(spec.source)

    def read_unless_task(spec: QuestionSpec) -> QuestionSpec:
        if isinstance(spec.source, str) and is_task_name(spec.source):
            return spec
        questions = load_questions(
            spec.source,
            split=spec.split,
            limit=spec.limit,
            normalization=macros.get("ANSWER_MATCHING"),
            columns=macros.get("COLUMNS") if is_file(spec) else None,
        )
        return QuestionSpec(questions)

    if macros.get("COLUMNS") and not any(map(is_file, specs)):
        raise UserError("COLUMNS is for question files, and this run reads none. Set TASK, or leave COLUMNS out.")
    with synchronize_errors():
        specs = [read_unless_task(spec) for spec in specs]
    with synchronize_errors():  # a separate block, because `plan_model` starts with a collective
        plan = plan_model(
            macros["MODEL"],
            dtype=macros["DTYPE"],
            vocabulary=macros["VOCABULARY"],
            tokenization=macros["TOKENIZATION"],
            prompt=macros["PROMPT"],
            max_input_tokens=macros["MAX_INPUT_TOKENS"],
            model_parallel=macros["MODEL_PARALLEL"],
            training=trains,
        )
        for spec in specs:
            if isinstance(spec.source, Questions):
                tokenize_questions(plan, spec.source, needs_answers=needs_answers)
    return plan, specs


def read_inputs(
    macros: Macros, plan: ModelPlan | None, specs: list[QuestionSpec], *, needs_answers: bool, evaluates: bool
) -> Inputs:
    """Reads and checks the seqio Tasks.

    Args:
        macros: The run's macros.
        plan: From `plan_inputs`.
        specs: From `plan_inputs`.
        needs_answers: Whether every question must have an answer.
        evaluates: Whether the first question set must be one that the model was not trained on.

    Returns:
        The inputs.
    """
    if plan is None or not specs:
        return Inputs(plan)
    question_sets = []
    for index, spec in enumerate(specs):
        if isinstance(spec.source, str):
            from t5peek.data.seqio_tasks.reader import read_task_questions

            is_evaluated = evaluates and index == 0
            questions = read_task_questions(
                spec.source,
                split=spec.split,
                limit=spec.limit,
                normalization=macros.get("ANSWER_MATCHING"),
                tokenizer=plan.text.tokenizer,
                trained_on=plan.trained_on if is_evaluated else (),
            )
            tokenize_questions(plan, questions, needs_answers=needs_answers, is_evaluated=is_evaluated)
        else:
            questions = attach_answer_metrics(spec.source)
        question_sets.append(questions)
    # A released model's preset sets the model's own prompt, which is not a request to change the Task's.
    allowed_prompts = (None, plan.checkpoint.prompt_metadata.prompt, *(questions.prompt for questions in question_sets))
    if macros["PROMPT"] not in allowed_prompts and all(isinstance(spec.source, str) for spec in specs):
        raise UserError(
            f"PROMPT is for question files, and Task {question_sets[0].name!r} writes its own inputs. Leave PROMPT out."
        )
    secondary_questions = question_sets[1] if len(question_sets) > 1 else None
    return Inputs(plan, question_sets[0], secondary_questions)


def resolve_paths(value: Any, marker: InputPath) -> Any:
    """Returns the `value` of an option that has `marker`, with each local path or glob pattern made absolute."""
    if isinstance(value, tuple):
        return tuple(resolve_paths(item, marker) for item in value)
    if value is None or (marker.may_be_task and is_task_name(value)):
        return value
    label, path = split_label(value) if marker.has_labels else ("", value)
    is_local_pattern = "*" in path and "://" not in path
    if not (is_local_pattern or Path(path).exists()):
        return value
    absolute_path = str(Path(path).resolve())
    return f"{label}={absolute_path}" if label else absolute_path
