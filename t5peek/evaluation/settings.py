"""The settings that several studies share. This module does not import JAX, so `--help` can use it."""

from typing import Annotated, Literal

from pydantic import Field

from t5peek.common.constants import Ablation, Reduction
from t5peek.common.settings import Settings, UniqueItems
from t5peek.evaluation.metrics import EXACT_MATCH, METRICS, SHORT_ANSWER_METRICS, Metric, list_metrics
from t5peek.tokenization.limits import ANSWER_TOKENS_CEILING

MAX_SEED_COUNT = 100

OnlyKnown = Annotated[
    bool,
    Field(
        description="Evaluate only the questions on which the unmodified model's answer is correct, "
        "or scores above 0 by a graded metric. This is faster."
    ),
]
GradientReduction = Annotated[
    Reduction,
    Field(
        description="How grad_avg reduces the gradients of a unit's weights. absolute: the mean of their magnitudes. "
        "signed: their mean, and attn keeps its sign too. absolute_mean: the magnitude of their mean. max: the largest "
        "magnitude."
    ),
]
AblationSetting = Annotated[
    Ablation,
    Field(
        description="What replaces a masked unit's output. zero: nothing, as in the paper. mean: its mean over the "
        "tokens of the scoring questions. resample: its output on another scoring question. Refits and exports need "
        "zero."
    ),
]
PruningStep = Annotated[
    float, Field(ge=0.001, le=1, description="The fraction of the original units masked per round.")
]


class SeedSettings(Settings):
    """For studies that make random choices."""

    seed: int = Field(0, ge=0, le=2**31 // MAX_SEED_COUNT - 1, description="The seed of every random choice.")

    def derive_seeds(self, count: int) -> range:
        """Returns `count` seeds for random orders or noise. Different values of `seed` share none."""
        return range(self.seed * MAX_SEED_COUNT, self.seed * MAX_SEED_COUNT + count)


class DecodingSettings(Settings):
    """For studies that generate answers."""

    max_answer_tokens: int | None = Field(
        None,
        ge=1,
        le=ANSWER_TOKENS_CEILING,
        description="The length at which an answer is truncated. None: enough for the accepted answers, and "
        "at least 32.",
    )

    @property
    def answer_limit(self) -> int:
        """`max_answer_tokens`, after `resolve_settings`."""
        assert self.max_answer_tokens is not None
        return self.max_answer_tokens

    @property
    def selected_metrics(self) -> list[Metric]:
        """The metrics that grade the answers."""
        return [EXACT_MATCH]

    @property
    def task_metric(self) -> Metric:
        """The first of `selected_metrics`."""
        return self.selected_metrics[0]

    @property
    def needs_answers(self) -> bool:
        """Whether any of `selected_metrics` needs accepted answers."""
        return any(metric.needs_answers for metric in self.selected_metrics)


class MetricSettings(DecodingSettings):
    """For studies that suit any text-to-text task."""

    metrics: Annotated[UniqueItems[Literal[tuple(METRICS)]], Field(min_length=1)] | None = Field(  # type: ignore[valid-type]
        None,
        description="How answers are graded. The first is the task's metric, which findings, stopping rules and known "
        "answers follow. rouge is ROUGE-L. agreement and agreement_chrf compare with the unpruned model's outputs, and "
        "need no accepted answers. None: exact_match and f1 for short answers, chrf and bleu for sentences, or the "
        "three ROUGE variants if those are much shorter than the inputs.",
    )

    @property
    def selected_metrics(self) -> list[Metric]:
        """The metrics that `metrics` names, or before `resolve_settings` those of short answers."""
        return list_metrics(self.metrics or SHORT_ANSWER_METRICS)


class EvaluationSettings(SeedSettings, DecodingSettings):
    """What an `Evaluator` needs."""


class LossSettings(MetricSettings, EvaluationSettings):
    """For studies that compute a loss on the answer."""

    target: Literal["auto", "first", "likeliest"] = Field(
        "auto",
        description="The answer text that the loss is computed on. auto: the target field, else the likeliest letter "
        "case of any accepted answer; first under chrF, BLEU or ROUGE. first: the first answer. likeliest: the "
        "likeliest answer as written. Under agreement it is always the unpruned model's output.",
    )
