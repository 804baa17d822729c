"""Explains answers by logit attribution, token attribution and patching."""

import dataclasses
import itertools
from typing import TYPE_CHECKING

import pandas as pd

from t5peek.common.arguments import check_choice, check_integer, spell_setting
from t5peek.common.errors import UserError
from t5peek.common.input_warnings import warn_about_input
from t5peek.common.progress import create_progress_bar
from t5peek.common.settings import expand_settings
from t5peek.common.step_cache import StepCache
from t5peek.common.views.attention import MAX_WEIGHTS, AttentionView
from t5peek.common.views.tokens import TokenView, show_tokens
from t5peek.data import Questions, QuestionSource, load_questions
from t5peek.data.formats.tables import TABLE_EXTENSIONS
from t5peek.engine.model import Model, check_model
from t5peek.evaluation.coverage import check_coverage
from t5peek.evaluation.task_defaults import resolve_settings
from t5peek.methods.contrast_pairs import MIN_METRIC_GAP, ContrastPair
from t5peek.nn.hooks import Site
from t5peek.nn.sublayers import CROSS_ATTENTION, SUBLAYERS, list_sublayers
from t5peek.studies.explanation.config import DEFAULT_EXAMPLE, ExplanationSettings
from t5peek.studies.explanation.findings import describe_result
from t5peek.studies.explanation.pairs import prepare_questions
from t5peek.studies.explanation.steps import Explanation, explain_question
from t5peek.studies.explanation.tables import TOKEN_MEASURES, TableBuilder

if TYPE_CHECKING:
    from t5peek.reporting.sheet import Sheet


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class ExplanationResult:
    """The result of `explain_answer`.

    A table with a column `example` has rows for each question. The others are means over `count` questions, with 95%
    intervals in the columns that end in `_low` and `_high`. Of several questions, input tokens are grouped by `role`.

    Attributes:
        questions: One row for each question, with the explained `answer`, its `probability`, the `metric`, the
            `key_token`, and what the attributions add up to.
        predictions: The likeliest tokens at each `position` of each answer, and its `explained_logit`.
        logit_attribution: The `attribution` of each answer `position`'s logit to each `sublayer`, `layer` and `head`.
        key_attribution: The same for the key token only, whose position may differ between questions.
        cross_attribution: Each cross-attention head's share of the key token's logit, and its `attention`, by input
            token.
        token_attribution: `integrated_gradients`, `gradient_x_input` and `cross_attention` for each input token.
        role_attribution: The same, summed within each `role`.
        neurons: The decoder's neurons with the largest share of the key token's logit, with their `promoted_tokens`.
        patching: The fraction of the metric that each patch has `recovered`, by `method` and `receiver`.
        attention: An interactive view of the first question's attention patterns. None if they are too large for one.
    """

    questions: pd.DataFrame
    predictions: pd.DataFrame
    logit_attribution: pd.DataFrame
    key_attribution: pd.DataFrame
    cross_attribution: pd.DataFrame
    token_attribution: pd.DataFrame
    role_attribution: pd.DataFrame
    neurons: pd.DataFrame
    patching: pd.DataFrame
    attention: AttentionView | None

    @property
    def finding(self) -> str:
        """The main results, in a few sentences."""
        inputs = self.token_attribution if len(self.questions) == 1 else self.role_attribution
        return describe_result(self.questions, self.key_attribution, inputs, self.patching)

    def plot(self, name: str = "logit_attribution") -> "Sheet":
        """Draws one of the report's figures.

        Args:
            name: `logit_attribution`, `cross_attribution` or `token_attribution`; or, with a corrupted question,
                `activation_patching`, `attribution_patching` or `path_patching`.

        Returns:
            The figure.
        """
        from t5peek.studies.explanation import plots

        inputs = self.token_attribution if len(self.questions) == 1 else self.role_attribution
        methods = [f"{method}_patching" for method in self.patching["method"].unique()]
        check_choice("name", name, ["logit_attribution", "cross_attribution", "token_attribution", *methods])
        if name == "logit_attribution":
            return plots.plot_logit_attribution(self.key_attribution)
        if name == "cross_attribution":
            return plots.plot_cross_attribution(self.cross_attribution)
        if name == "token_attribution":
            return plots.plot_token_attribution(inputs)
        rows = self.patching[self.patching["method"] == name.removesuffix("_patching")]
        return plots.plot_paths(rows) if name == "path_patching" else plots.plot_patching(rows)

    def show_tokens(self, example: int = 0, measure: str = "integrated_gradients") -> TokenView:
        """Colours one question's tokens by their attribution.

        Args:
            example: The question's index.
            measure: `integrated_gradients`, `gradient_x_input` or `cross_attention`.

        Returns:
            A view that a notebook displays.
        """
        check_integer("example", example, 0, len(self.questions) - 1)
        check_choice("measure", measure, list(TOKEN_MEASURES))
        rows = self.token_attribution[self.token_attribution["example"] == example]
        return show_tokens(rows["token"].tolist(), rows[measure], labels=[TOKEN_MEASURES[measure]])

    def __repr__(self) -> str:
        return self.finding


@expand_settings(ExplanationSettings)
def explain_answer(
    model: Model,
    questions: QuestionSource = None,
    *,
    answer: str | None = None,
    contrast: str | None = None,
    corrupted_question: str | None = None,
    step_cache: StepCache | None = None,
    settings: ExplanationSettings,
) -> ExplanationResult:
    """Attributes an answer to heads, neurons and input tokens, and patches it into a corrupted question.

    Args:
        model: The result of `t5peek.load`.
        questions: The text of one question, or anything that `t5peek.questions` accepts, which may have the columns
            `contrast` and `corrupted_question`. By default, a built-in example.
        answer: The answer to that one question. By default, the model's own.
        contrast: Another answer, whose log-probability is subtracted from that of `answer`.
        corrupted_question: A variant of that question, of any length. Without it, nothing is patched.
        step_cache: Stores finished steps. By default nothing is stored.

    Returns:
        The tables, averaged if there are several questions.
    """
    check_model(model)
    step_cache = step_cache or StepCache()
    questions = _load_questions(questions, answer=answer, contrast=contrast, corrupted_question=corrupted_question)
    settings = resolve_settings(settings, model.text, questions)
    check_coverage(model.text, questions, settings, needs_answers=False)
    prepared = prepare_questions(model, questions, settings, step_cache)
    explanations = []
    with create_progress_bar("explaining", len(questions)) as progress:
        for question in prepared:
            explanations.append(explain_question(model, question, settings, step_cache))
            progress.update()
    _warn_about_questions(questions, explanations, settings)

    builder = TableBuilder(model, explanations, settings)
    token_attribution = builder.build_token_attribution()
    return ExplanationResult(
        questions=builder.build_questions(),
        predictions=builder.build_predictions(),
        logit_attribution=builder.build_logit_attribution(),
        key_attribution=builder.build_logit_attribution(is_key_only=True),
        cross_attribution=builder.build_cross_attribution(),
        token_attribution=token_attribution,
        role_attribution=builder.build_role_attribution(token_attribution),
        neurons=builder.build_neurons(),
        patching=builder.build_patching(),
        attention=_record_attention(model, prepared[0].pair),
    )


def _load_questions(source: QuestionSource, **fields: str | None) -> Questions:
    has_fields = any(value is not None for value in fields.values())
    if source is None and not has_fields:
        return load_questions([DEFAULT_EXAMPLE])
    if isinstance(source, str) and not source.lower().removesuffix(".gz").endswith(TABLE_EXTENSIONS):
        is_text = has_fields or source.endswith(("?", "\uff1f")) or len(source.split()) > 1  # no Task has such a name
        if is_text:
            return load_questions([{"question": source, **fields}])
    if has_fields:
        raise UserError(
            "answer=, contrast= and corrupted_question= go with one question's text. Give a list or a file fields of "
            "those names."
        )
    return load_questions(source)


def _record_attention(model: Model, pair: ContrastPair) -> AttentionView | None:
    """Returns a view of as many kinds of attention as fit, with cross-attention first."""
    lengths = {"encoder": len(pair.clean), "decoder": len(pair.answer)}
    sites = []
    weight_count = 0
    for sublayer in (CROSS_ATTENTION, SUBLAYERS["encoder"], SUBLAYERS["decoder"]):
        own_sites = [
            Site.in_sublayer(sublayer_id, "pattern") for sublayer_id in list_sublayers(model.config, [sublayer])
        ]
        key_count = lengths["encoder" if sublayer is CROSS_ATTENTION else sublayer.stack]
        own_count = len(own_sites) * model.config.num_heads * lengths[sublayer.stack] * key_count
        if weight_count + own_count <= MAX_WEIGHTS:
            sites += own_sites
            weight_count += own_count
    if not sites:
        return None
    return model.run_with_cache([pair.clean], [pair.answer], names_filter=sites)[1].show_attention()


def _warn_about_questions(questions: Questions, explanations: list[Explanation], settings: ExplanationSettings) -> None:
    def warn_if_any(is_affected: list[bool], message: str) -> None:
        if origins := list(itertools.compress(questions.origins, is_affected)):
            warn_about_input(f"For {len(origins):,} of {len(questions):,} questions, {message}", origins)

    warn_if_any(
        [not explanation.tokens["is_converged"] for explanation in explanations],
        f"integrated gradients did not reach its tolerance in {settings.max_integration_steps} steps. Raise "
        f"{spell_setting('max_integration_steps')}.",
    )
    warn_if_any(
        [bool(explanation.patching) and not explanation.is_patched for explanation in explanations],
        f"nothing was patched, because the corrupted question changes the metric by less than {MIN_METRIC_GAP}. Change "
        "a word that the answer depends on.",
    )
    warn_if_any(
        [bool(item.is_patched and item.patching["corrupted"] > item.patching["clean"]) for item in explanations],
        "the corrupted question has the higher metric, so a patch that recovers the clean run lowers it. Check that "
        "the answer belongs to the clean question.",
    )
