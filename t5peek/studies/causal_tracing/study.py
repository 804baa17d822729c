"""Causal tracing (Meng et al. 2022) and the encoder and decoder lenses, for one fact at a time."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from t5peek.common.errors import UserError
from t5peek.common.input_warnings import warn_about_input
from t5peek.common.progress import create_progress_bar
from t5peek.common.settings import expand_settings
from t5peek.common.step_cache import StepCache
from t5peek.data import Questions, QuestionSource, load_questions
from t5peek.engine.batching import TokenizedExample
from t5peek.engine.model import Model, check_model
from t5peek.evaluation.coverage import check_coverage
from t5peek.evaluation.examples import tokenize_questions
from t5peek.evaluation.grading import grade_predictions, locate_prediction, warn_if_capped
from t5peek.evaluation.passes import run_cached_pass
from t5peek.evaluation.task_defaults import resolve_settings
from t5peek.methods.activation_patching import Patcher, compute_embedding_std
from t5peek.studies.causal_tracing.config import TraceSettings
from t5peek.studies.causal_tracing.findings import describe_fact
from t5peek.studies.causal_tracing.subjects import locate_subjects
from t5peek.studies.causal_tracing.tables import TracedExample, build_average_table
from t5peek.studies.causal_tracing.tracer import FactTracer, is_affected, plan_draws

if TYPE_CHECKING:
    from t5peek.reporting.sheet import Sheet

TRACED = "traced"
SKIP_REASONS = {  # by status
    "wrong_answer": "the model gets it wrong",
    "no_subject": "no subject was given or found",
    "subject_not_in_question": "its subject is not in it",
    "unaffected": "noise on its subject does not halve the answer's probability",
}
_MIN_LENS_TOKENS = 8


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class TraceResult:
    """The result of `trace`. In every table, `example` is the question's index.

    Attributes:
        table: One row for each traced question, `method`, `stack`, `state`, `layer` and `place` (the index of a token
            or head), with its `token` and `role`. `recovered`, `recovered_low` and `recovered_high` are the fraction
            of the lost log-probability that the restoration recovers and its 95% interval over `draws` draws of noise.
            `probability` is the answer's.
        questions: One row for each question, with `subject`, `prediction`, `clean_probability`,
            `corrupted_probability`, `status` (`traced`, or why it was not) and `finding`.
        peaks: The strongest feed-forward outputs and cross-attention heads, restored exactly. It has the columns of
            `table` except `method`. `is_tied` marks those not significantly below the best of their stack and state,
            and `is_tied_across_stacks` each stack's best feed-forward output unless it is below the other's.
        lenses: One row for each question, `stack` and `layer`, with the lens's `text`, whether that is the
            `same_answer` as the model's, and the `probability` of the model's answer.
        average: The mean of `table` over `count` questions for each `role`, with its 95% interval over questions.
    """

    table: pd.DataFrame
    questions: pd.DataFrame
    peaks: pd.DataFrame
    lenses: pd.DataFrame
    average: pd.DataFrame

    def plot(self, example: int | None = None, method: str | None = None) -> "Sheet":
        """Draws a trace by layer and token.

        Args:
            example: The index of a traced question. By default the only one, or else the average.
            method: By default the first of `methods`.

        Returns:
            A figure with one heatmap for each state.
        """
        from t5peek.studies.causal_tracing.plots import plot_trace

        rows = self.table if example is None else self.table[self.table["example"] == example]
        if rows.empty:
            raise UserError(f"There is no trace to plot. {self.questions['finding'][example or 0]}")
        if rows["example"].nunique() > 1:
            rows = self.average
        return plot_trace(rows[rows["method"] == (method or rows["method"].iloc[0])])

    def __repr__(self) -> str:
        if len(self.questions) == 1:
            return self.questions["finding"][0]
        return repr(self.questions[["question", "subject", "prediction", "status"]])


@expand_settings(TraceSettings)
def trace(
    model: Model,
    questions: QuestionSource,
    *,
    subject: str | None = None,
    answer: str | None = None,
    step_cache: StepCache | None = None,
    settings: TraceSettings,
) -> TraceResult:
    """Locates where each fact is recalled: adds noise to its subject, and restores one clean state at a time.

    Args:
        model: The result of `t5peek.load`.
        questions: Anything that `t5peek.questions` accepts, or the text of one question, which must end in "?" unless
            `subject` or `answer` is given. For a question without accepted answers, any prediction is traced.
        subject: The words of that one question that get noise. By default its longest name.
        answer: The correct answer to that one question.
        step_cache: Stores finished steps. By default nothing is stored.

    Returns:
        The effects of the restorations, the lenses and each question's finding.
    """
    check_model(model)
    step_cache = step_cache or StepCache()
    questions = _load_questions(questions, subject, answer)
    examples = tokenize_questions(model, questions, needs_answers=False)
    examples = [TokenizedExample(example.inputs) for example in examples]
    settings = resolve_settings(settings, model.text, questions)
    max_tokens = settings.answer_limit
    check_coverage(model.text, questions, settings, needs_answers=False)
    subjects, spans = locate_subjects(model, questions, settings)
    outputs = run_cached_pass(
        model, examples, name="answers", step_cache=step_cache, max_answer_tokens=max_tokens
    ).outputs
    grades = grade_predictions(model, questions, examples, outputs)
    warn_if_capped(questions, grades, max_tokens)
    is_wrong = np.array([bool(question.answers) for question in questions]) & ~grades["correct"].to_numpy()
    fact_count = sum(bool(span) for span, wrong in zip(spans, is_wrong, strict=True) if not wrong)
    sigma = settings.noise_scale * compute_embedding_std(model)
    effects: list[pd.DataFrame] = []
    peaks: list[pd.DataFrame] = []
    lenses: list[dict[str, Any]] = []

    def trace_question(index: int) -> dict[str, Any]:
        """Extends the three tables, and returns the question's status, finding and probabilities."""
        question = questions[index]
        prediction = grades["prediction"][index]
        if is_wrong[index]:
            detail = f" It says {prediction!r}, not {question.target!r}."
            if model.retained_units:
                detail += " If pruning lost this fact, trace it in the original model."
            return _describe_skip(question.question, "wrong_answer", detail)
        if not spans[index]:
            return _describe_skip(question.question, "subject_not_in_question" if subjects[index] else "no_subject")

        target = locate_prediction(model, question, examples[index], outputs.answers[index]).output_ids
        tokens = TokenizedExample(examples[index].inputs, target)
        create_patcher = functools.partial(Patcher, model, tokens, spans[index], sigma=sigma, seed=settings.seed)
        plan = plan_draws(settings.noise_seeds, fact_count, len(tokens.inputs) + len(target))
        tracer = FactTracer(create_patcher, settings.methods, plan)
        lens_length = min(max(_MIN_LENS_TOKENS, len(target)), max_tokens)
        maps = step_cache.get_or_compute(f"trace-{index}", lambda: tracer.compute_maps(lens_length), phase="tracing")
        fact = TracedExample(index, tokens, spans[index], maps, model.text.required_tokenizer)
        lenses.extend(fact.list_lens_rows(questions.normalize))
        clean = float(np.exp(maps["clean"]))
        corrupted = float(np.exp(maps["corrupted"].astype(float)).mean())
        probabilities = {"clean_probability": clean, "corrupted_probability": corrupted}
        if not is_affected(maps):
            return probabilities | _describe_skip(question.question, "unaffected")

        peak_arrays = step_cache.get_or_compute(f"peaks-{index}", lambda: tracer.compute_peaks(maps), phase="tracing")
        peak_table = fact.build_peak_table(peak_arrays)
        peaks.append(peak_table)
        effects.extend(fact.build_effect_table(method, peak_table) for method in settings.methods)
        finding = (
            f"Noise on {subjects[index]!r} takes the probability of {prediction!r} from {clean:.2g} to "
            f"{corrupted:.2g}. {describe_fact(peak_table)}"
        )
        return probabilities | {"status": TRACED, "finding": finding}

    rows = []
    with create_progress_bar("tracing", len(questions)) as progress:
        for index, question in enumerate(questions):
            row = {"example": index, "question": question.question, "subject": subjects[index]}
            rows.append(row | {"prediction": grades["prediction"][index]} | trace_question(index))
            progress.update()
    _warn_about_untraced(questions, [row["status"] for row in rows])
    table = pd.concat(effects, ignore_index=True) if effects else pd.DataFrame(columns=["example", "method"])
    return TraceResult(
        table=table,
        questions=pd.DataFrame(rows),
        peaks=pd.concat(peaks, ignore_index=True) if peaks else pd.DataFrame(),
        lenses=pd.DataFrame(lenses),
        average=build_average_table(table),
    )


def _load_questions(source: QuestionSource, subject: str | None, answer: str | None) -> Questions:
    if isinstance(source, str) and (subject or answer or source.strip().endswith("?")):
        return load_questions([{"question": source, "subject": subject, "answer": answer}])
    if subject or answer:
        raise UserError("subject= and answer= go with one question's text. Give a list or file fields of those names.")
    return load_questions(source)


def _describe_skip(question: str, status: str, detail: str = "") -> dict[str, Any]:
    return {"status": status, "finding": f"{question!r} was not traced: {SKIP_REASONS[status]}.{detail}"}


def _warn_about_untraced(questions: Questions, statuses: list[Any]) -> None:
    pairs = zip(questions.origins, statuses, strict=True)
    origins = [origin for origin, status in pairs if status == "subject_not_in_question"]
    if origins:
        message = f"{len(origins):,} of {len(questions):,} subjects are not in their question. Check their spelling."
        warn_about_input(message, origins)
    if set(statuses) == {"wrong_answer"}:
        warn_about_input("Nothing was traced. Check the answers, or leave them out to trace what the model says.")
