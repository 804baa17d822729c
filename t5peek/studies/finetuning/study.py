"""Trains a model, with evaluations and gradient maps at its checkpoints (the paper's section 3.1)."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import pandas as pd

from t5peek.common.arguments import spell_setting
from t5peek.common.hashing import hash_content
from t5peek.common.progress import logger
from t5peek.common.settings import expand_settings
from t5peek.common.step_cache import StepCache
from t5peek.common.storage import make_path
from t5peek.data import Questions, QuestionSource, load_questions
from t5peek.data.corpus.reader import read_passages
from t5peek.data.relations import Relation, list_relations, load_relations
from t5peek.engine.batching import TokenizedExample
from t5peek.engine.model import Model, check_model
from t5peek.engine.saving import check_empty_directory
from t5peek.evaluation.cloze import check_relations
from t5peek.evaluation.coverage import check_coverage, check_texts
from t5peek.evaluation.examples import tokenize_questions
from t5peek.evaluation.grading import compute_task_metrics, grade_predictions, warn_if_capped
from t5peek.evaluation.intervals import compute_t_interval, to_columns
from t5peek.evaluation.metric_values import estimate_metrics, measure_answers
from t5peek.evaluation.metrics import list_metrics
from t5peek.evaluation.passes import run_cached_pass
from t5peek.evaluation.splits import hold_out_questions
from t5peek.evaluation.task_defaults import resolve_settings
from t5peek.studies.finetuning.config import FinetuneSettings
from t5peek.studies.finetuning.consistency_loss import create_consistency_sampler, hold_out_relations
from t5peek.studies.finetuning.denoising import create_salient_span_sampler, create_span_corruption_sampler
from t5peek.studies.finetuning.sampling import TrainingSampler, create_text_to_text_sampler
from t5peek.studies.finetuning.training_run import TrainingRun
from t5peek.studies.gradient_maps.maps import GradientMaps, compute_gradient_maps, concatenate_tables
from t5peek.studies.paraphrase_consistency.metrics import compare_metrics, tabulate_changes
from t5peek.studies.paraphrase_consistency.study import ConsistencyResult, consistency

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class FinetuneResult:
    """The result of `finetune`. The last four attributes are set only for the `consistency` objective.

    Attributes:
        model: The model after the last step.
        table: One row for each evaluated step. Columns: `step`; each of `metrics` and `target_log_prob`, with
            its 95% interval in `NAME_low` and `NAME_high`; and a Task's own `task/...` metrics.
        losses: One row for each training step. Columns: `step` and `loss`.
        predictions: One row for each evaluated step and question. Columns: `step`, `question`, `prediction`, `correct`.
        maps: The gradient maps, by step.
        trained_on: The number of examples, sequences, sentences or facts in an epoch.
        consistency: One row for each evaluated step. Columns: `step`, the mean metrics of the held-out relations, and
            each `METRIC_change` since step 0, with intervals.
        relations: One row for each evaluated step and held-out relation: `step`, and `ConsistencyResult.table`.
        control: As `consistency` for the control with lambda 0, with each `METRIC_gain` of the model over it.
        trained_relations: The names of the relations that were trained on.
    """

    model: Model
    table: pd.DataFrame
    losses: pd.DataFrame
    predictions: pd.DataFrame
    maps: dict[int, GradientMaps]
    trained_on: int
    consistency: pd.DataFrame | None = None
    relations: pd.DataFrame | None = None
    control: pd.DataFrame | None = None
    trained_relations: Sequence[str] = ()

    def plot(self) -> "Figure":
        """Returns the curves of the training loss and of the evaluations."""
        from t5peek.studies.finetuning.plots import plot_training_curves

        return plot_training_curves(self.losses, self.table)

    def __repr__(self) -> str:
        names = [metric.name for metric in list_metrics(self.table.columns)]
        return repr(self.table[["step", *names, "target_log_prob"]])


class _Evaluation(NamedTuple):
    grades: pd.DataFrame
    predictions: pd.DataFrame
    maps: GradientMaps | None
    consistency: ConsistencyResult | None


@expand_settings(FinetuneSettings)
def finetune(
    model: Model,
    questions: QuestionSource,
    *,
    train_questions: QuestionSource = None,
    corpus: Sequence[str] | str | os.PathLike[str] | None = None,
    relations: Sequence[Relation] | None = None,
    train_relations: Sequence[Relation] | None = None,
    checkpoints: str | os.PathLike[str] | None = None,
    step_cache: StepCache | None = None,
    settings: FinetuneSettings,
) -> FinetuneResult:
    """Trains all weights of a model, and evaluates it at step 0 and at every checkpoint.

    Args:
        model: The result of `t5peek.load`. It is left unchanged.
        questions: The questions to evaluate on: anything that `t5peek.questions` accepts.
        train_questions: For `text_to_text`. By default half of `questions`, which is then not evaluated.
        corpus: For the span objectives: a list of passages, or the path of a text or JSONL corpus.
        relations: For `consistency`: those that are not trained on are evaluated. By default the built-in ones.
        train_relations: For `consistency`. By default half of `relations`.
        checkpoints: A new or empty directory to save the checkpoints in. By default none is saved. A checkpoint
            has only the weights, so give the same `mask` and `interventions` when you use it.
        step_cache: Stores finished steps. With it, training resumes from the checkpoints in `checkpoints`.

    Returns:
        The trained model, the losses and the evaluations.

    Raises:
        UserError: The training data do not suit the objective, or leave nothing to evaluate on.
    """
    check_model(model)
    questions = load_questions(questions)
    settings.check_training_data(
        has_questions=train_questions is not None,
        has_corpus=corpus is not None,
        has_relations=bool(relations or train_relations),
    )
    directory = None if checkpoints is None else make_path(checkpoints)
    if directory and step_cache is None:
        check_empty_directory(directory)
    step_cache = step_cache or StepCache()
    if settings.prefix:
        model = dataclasses.replace(model, text=dataclasses.replace(model.text, prefix=settings.prefix.strip()))
    settings = resolve_settings(settings, model.text, questions)
    check_coverage(model.text, questions, settings, needs_answers=True)

    prompt = questions.prompt
    held_out_relations: list[Relation] = []
    if settings.objective == "text_to_text":
        questions, train_questions = _split_questions(model, questions, train_questions, settings)
        train_examples = tokenize_questions(model, train_questions, needs_answers=True, is_evaluated=False)
        sampler = create_text_to_text_sampler(train_examples, settings.seed)
        prompt = train_questions.prompt
    elif corpus is not None:
        sampler = _create_denoising_sampler(model, corpus, settings)
    else:
        relations = list_relations(relations or load_relations())
        train_relations = list_relations(train_relations) if train_relations else None
        held_out_relations, train_relations = hold_out_relations(relations, train_relations, seed=settings.seed)
        check_relations(model.text, train_relations)
        sampler = create_consistency_sampler(train_relations, model.text, settings, weight=settings.consistency_weight)
    examples = tokenize_questions(model, questions, needs_answers=True)
    control_facts = {}
    if train_relations and settings.consistency_control and settings.consistency_weight:
        control_facts = _train_control(model, train_relations, held_out_relations, settings, step_cache)

    model = dataclasses.replace(model, text=model.text.replace_prompt(prompt))
    run = TrainingRun(model, sampler, settings, step_cache, directory)
    evaluate = functools.partial(_evaluate_model, questions, examples, held_out_relations, settings)
    losses: list[float] = []
    evaluations: dict[int, _Evaluation] = {}
    rows = []
    for previous_step, step in itertools.pairwise([0, *settings.evaluation_steps]):
        if step:
            losses += run.compute_losses(previous_step, step)
        evaluations |= run.evaluate_at_steps([step], evaluate, name=f"examine-{step}", phase="evaluating")
        grades = evaluations[step].grades
        estimates = estimate_metrics(
            measure_answers(settings.selected_metrics, questions, grades, evaluations[0].grades)
        )
        estimates["target_log_prob"] = compute_t_interval(grades["target_log_prob"].to_numpy())
        rows.append({"step": step, **to_columns(estimates), **compute_task_metrics(questions, grades)})
        logger.info(f"step {step:,}: {settings.task_metric.phrase} {rows[-1][settings.task_metric.name]:.1f}")

    result = FinetuneResult(
        model=run.advance_to_step(settings.train_steps),
        table=pd.DataFrame(rows),
        losses=pd.DataFrame({"step": range(1, len(losses) + 1), "loss": losses}),
        predictions=pd.concat([evaluation.predictions for evaluation in evaluations.values()], ignore_index=True),
        maps={step: evaluation.maps for step, evaluation in evaluations.items() if evaluation.maps},
        trained_on=len(sampler.items),
        trained_relations=[relation.name for relation in train_relations or ()],
    )
    return _add_consistency_tables(result, evaluations, control_facts) if held_out_relations else result


def _split_questions(
    model: Model, questions: Questions, train_source: QuestionSource, settings: FinetuneSettings
) -> tuple[Questions, Questions]:
    """Returns the questions to evaluate on, and those to train on."""
    train_questions = None
    if train_source is not None:
        train_questions = load_questions(train_source)
        check_coverage(model.text, train_questions, settings, needs_answers=True)
    setting = spell_setting("train_questions", "TRAIN_TASK")
    return hold_out_questions(model.text, questions, train_questions, seed=settings.seed, setting=setting)


def _create_denoising_sampler(
    model: Model, corpus: Sequence[str] | str | os.PathLike[str], settings: FinetuneSettings
) -> TrainingSampler:
    passages = read_passages(corpus, settings.text_field) if isinstance(corpus, str | os.PathLike) else list(corpus)
    tokenizer = model.text.required_tokenizer
    check_texts(tokenizer, passages, "passages of the corpus")
    if settings.objective == "span_corruption":
        return create_span_corruption_sampler(passages, tokenizer, settings)
    return create_salient_span_sampler(passages, tokenizer, settings)


def _train_control(
    model: Model,
    train_relations: Sequence[Relation],
    held_out_relations: Sequence[Relation],
    settings: FinetuneSettings,
    step_cache: StepCache,
) -> dict[int, pd.DataFrame]:
    """Trains on the same batches and dropout with lambda 0. Returns `ConsistencyResult.facts` by step, after 0."""

    def evaluate_control(trained_model: Model, step: int, cache: StepCache) -> pd.DataFrame:
        return consistency(trained_model, held_out_relations, step_cache=cache, name=f"control-{step}").facts

    if not step_cache.contains("control"):
        logger.info(f"Training the control first, with {spell_setting('consistency_weight')}=0.")
    sampler = create_consistency_sampler(train_relations, model.text, settings, weight=0)
    run = TrainingRun(model, sampler, settings, step_cache)
    return run.evaluate_at_steps(settings.evaluation_steps[1:], evaluate_control, name="control", phase="control")


def _evaluate_model(
    questions: Questions,
    examples: list[TokenizedExample],
    relations: Sequence[Relation],
    settings: FinetuneSettings,
    model: Model,
    step: int,
    step_cache: StepCache,
) -> _Evaluation:
    max_tokens = settings.answer_limit
    answers = run_cached_pass(model, examples, name="answers", step_cache=step_cache, max_answer_tokens=max_tokens)
    grades = grade_predictions(model, questions, examples, answers.outputs)
    if step == settings.train_steps:
        warn_if_capped(questions, grades, max_tokens)
    predictions = pd.DataFrame({"step": step, "question": [example.question for example in questions]})
    maps = None
    if step in settings.gradient_steps:
        order = sorted(range(len(examples)), key=lambda index: hash_content(settings.seed, *examples[index]))
        sample = [examples[index] for index in order[: settings.gradient_questions]]
        maps = compute_gradient_maps(model, sample, name="gradients", step_cache=step_cache)
        maps.questions["example"] = np.array(questions.source_indices)[order][maps.questions["example"]]
    consistency_result = consistency(model, relations, step_cache=step_cache) if relations else None
    return _Evaluation(grades, predictions.join(grades[["prediction", "correct"]]), maps, consistency_result)


def _add_consistency_tables(
    result: FinetuneResult, evaluations: dict[int, _Evaluation], control_facts: dict[int, pd.DataFrame]
) -> FinetuneResult:
    results = {step: evaluation.consistency for step, evaluation in evaluations.items() if evaluation.consistency}
    facts = {step: results[step].facts for step in results}
    relations = concatenate_tables({step: results[step].table for step in results}, "step")
    control = None
    if control_facts:
        control_facts = {0: facts[0], **control_facts}
        gains = [to_columns(compare_metrics(facts[step], control_facts[step], "gain")) for step in facts]
        control = tabulate_changes(control_facts, "step").join(pd.DataFrame(gains))
    changes = tabulate_changes(facts, "step")
    return dataclasses.replace(result, consistency=changes, relations=relations, control=control)
