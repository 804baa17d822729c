"""The settings of `studies.finetune`, and the macros of its command."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from t5peek.cli.options import (
    CommonOptions,
    Limit,
    OptionalInput,
    OptionalPath,
    OptionalTask,
    RelationOptions,
    SpacyPipeline,
    TextField,
)
from t5peek.cli.spec import CommandSpec
from t5peek.common.arguments import spell_setting
from t5peek.common.constants import MAX_OBJECTS, MAX_PATTERNS
from t5peek.common.errors import UserError
from t5peek.common.settings import Items
from t5peek.evaluation.settings import EvaluationSettings, MetricSettings
from t5peek.tokenization.limits import TRAINING_LENGTH

SpanFormat = Literal["released", "sentinel"]
_Count = Annotated[int, Field(ge=1, le=10**7)]


class FinetuneSettings(MetricSettings, EvaluationSettings):
    """The keywords of `studies.finetune`."""

    objective: Literal["text_to_text", "span_corruption", "salient_span_masking", "consistency"] = Field(
        "text_to_text",
        description="The training objective. text_to_text trains on questions or any Task, span_corruption and "
        "salient_span_masking on a corpus, and consistency on paraphrased facts.",
    )
    prefix: str | None = Field(
        None, description="Text to put before every question or Task input. It is saved with the model. None: its own."
    )
    train_steps: _Count = Field(200, description="The number of optimiser steps.")
    batch_size: _Count = Field(32, description="The number of examples in a step, or of facts for consistency.")
    learning_rate: float = Field(0.001, ge=0, le=1, description="Adafactor's learning rate, which is constant.")
    dropout: float = Field(0.1, ge=0, le=0.9, description="The dropout rate.")
    checkpoint_every: _Count = Field(
        100, description="The number of steps between checkpoints. Each one, and the last step, is evaluated."
    )
    gradient_steps: Items[int] = Field(
        (), description="The steps after which gradient maps are computed. Each one above 0 adds a checkpoint."
    )
    gradient_questions: _Count = Field(
        256, description="The maximum number of evaluated questions that a gradient map averages over."
    )
    text_field: TextField = "text"
    sequence_length: int = Field(
        128, ge=2, le=TRAINING_LENGTH - 1, description="For span_corruption: the number of corpus tokens in an example."
    )
    span_format: SpanFormat = Field(
        "released",
        description="For salient_span_masking. released: the closed-book models' format, with the input "
        "'nem: ... _X_ ...' and the bare span as the target. sentinel: a sentinel replaces the span and precedes the "
        "target.",
    )
    spacy: SpacyPipeline = None
    consistency_weight: float = Field(
        0.05, ge=0, le=1000, description="Lambda, the weight of the consistency loss. With 0, only denoising remains."
    )
    consistency_control: bool = Field(
        True, description="For consistency: also train and report a control with lambda 0, which doubles the time."
    )
    paraphrases: int = Field(
        4, ge=2, le=MAX_PATTERNS, description="For consistency: the number of patterns sampled for a fact in a step."
    )
    candidates: int = Field(
        16,
        ge=2,
        le=MAX_OBJECTS,
        description="For consistency: the number of objects sampled for a fact in a step, including the true one.",
    )

    @model_validator(mode="after")
    def _check_gradient_steps(self) -> Self:
        if not all(0 <= step <= self.train_steps for step in self.gradient_steps):
            raise UserError(
                f"{spell_setting('gradient_steps')} must be from 0 to {spell_setting('train_steps')}="
                f"{self.train_steps}, not {list(self.gradient_steps)}."
            )
        return self

    @property
    def evaluation_steps(self) -> list[int]:
        """The steps that are evaluated, in order. All but step 0 are checkpoints."""
        return sorted({*range(0, self.train_steps, self.checkpoint_every), *self.gradient_steps, self.train_steps})

    def check_training_data(self, *, has_questions: bool, has_corpus: bool, has_relations: bool) -> None:
        """Raises `UserError` unless the kinds of training data that the caller has set suit `objective`."""
        objective = spell_setting("objective")
        corpus = spell_setting("corpus")
        train_questions = spell_setting("train_questions", "TRAIN_TASK")
        is_denoising = self.objective in ("span_corruption", "salient_span_masking")
        if has_corpus and not is_denoising:
            raise UserError(f"{corpus} is for {objective}=span_corruption or salient_span_masking. Set one of them.")
        if has_relations and self.objective != "consistency":
            raise UserError(f"Patterns, facts and relations are for {objective}=consistency. Set that.")
        if is_denoising and (has_questions or not has_corpus):
            raise UserError(f"{self.objective} trains on plain text. Set {corpus}, and leave {train_questions} unset.")
        if has_questions and self.objective == "consistency":
            raise UserError(f"consistency trains on relations. Leave {train_questions} and its split and limit unset.")


class FinetuneOptions(FinetuneSettings, RelationOptions, CommonOptions):
    """The macros of `python -m t5peek.finetune`."""

    train_task: OptionalTask = Field(
        None,
        description="For text_to_text: the seqio Task or question file to train on. Questions that are also evaluated "
        "are dropped. None: TASK's train split, or half of a question file.",
    )
    train_split: OptionalInput = Field(None, description="The split of the training Task. None: train.")
    train_limit: Limit = Field(None, description="Use only the first N training examples. None: LIMIT.")
    corpus: OptionalPath = Field(
        None,
        description="For span_corruption and salient_span_masking: a text or JSONL file, a directory of them, or a "
        "path with *. None: no corpus.",
    )
    train_relations: Items[str] | None = Field(
        None, description="For consistency: the relations to train on. None: half of RELATIONS."
    )

    @model_validator(mode="after")
    def _check_data_options(self) -> Self:
        self.check_training_data(
            has_questions=bool(self.train_task or self.train_split or self.train_limit),
            has_corpus=bool(self.corpus),
            has_relations=bool(self.patterns or self.facts or self.relations or self.train_relations),
        )
        return self


COMMAND = CommandSpec(
    name="finetune",
    description="Train the model, evaluating it on TASK and mapping its gradients at checkpoints.",
    options=FinetuneOptions,
    implementation="t5peek.studies.finetuning.command:FinetuneCommand",
)
