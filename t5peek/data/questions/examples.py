"""`Example`, a question with its answers, and `Questions`, a named sequence of them."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from functools import cached_property
from typing import Any, overload

from t5peek.common.arguments import spell_setting
from t5peek.common.errors import UserError
from t5peek.common.hashing import digest_json
from t5peek.data.formats.tables import describe_columns
from t5peek.data.formats.values import list_texts, parse_text_list
from t5peek.data.questions.metrics import Normalizer, normalize_squad
from t5peek.tokenization.prompts import TextCodec
from t5peek.tokenization.tokenizer import Tokenizer

MAX_QUESTIONS = 500_000
TEST_SPLIT = "test"  # a Task's default split, and the only split of a file or a list

TrainedSplits = Sequence[tuple[str, str]]  # (TFDS dataset, split expression) pairs that a model was trained on
# Takes examples' source indices, predictions and target log-probabilities.
TaskScorer = Callable[[Sequence[int], Sequence[str], Sequence[float]], dict[str, float]]


@dataclasses.dataclass(frozen=True)
class Example:
    """One question.

    Attributes:
        question: The text, without the model's prompt.
        answers: Every accepted answer. Empty for an unlabelled question.
        target: The answer that teacher forcing uses. Empty for an unlabelled question.
        type: The answer's entity type, such as "PERSON".
        subject: The substring of the question that causal tracing corrupts.
        is_target_fixed: False if `target` is only the default, and another answer may replace it.
        input_ids: Set, with the EOS token, if a seqio Task tokenizes the example. Otherwise the model does.
        target_ids: Like `input_ids`, for `target`.
        origin: Locates the example in messages, as in "a.csv, line 2".
        columns: The row's values by lower-case column name, for a prompt's placeholders. A passage is also `context`.
    """

    question: str
    answers: tuple[str, ...] = ()
    target: str = ""
    type: str | None = None
    subject: str | None = dataclasses.field(default=None, kw_only=True)
    is_target_fixed: bool = dataclasses.field(default=True, kw_only=True, compare=False)
    input_ids: tuple[int, ...] | None = None
    target_ids: tuple[int, ...] | None = None
    origin: str = dataclasses.field(default="", compare=False)
    columns: Mapping[str, Any] = dataclasses.field(default_factory=dict, kw_only=True, compare=False, repr=False)

    @property
    def has_passage(self) -> bool:
        """Whether `columns` has a `context` that is not empty."""
        passage = self.columns.get("context")
        return isinstance(passage, Sized) and len(passage) > 0

    def get_column_text(self, name: str) -> str:
        """Returns the column `name` as text, with commas between a list's items. Raises `UserError` if it is absent."""
        if name == "question":
            return self.question
        origin = self.origin or f"{self.question!r:.60}"
        if name not in self.columns:
            raise UserError(
                f"{origin}: {spell_setting('prompt')} has the placeholder {{{name}}}, and there is no such column."
                f" Correct either. {describe_columns(self.columns or ['question'])}"
            )
        return ", ".join(list_texts(parse_text_list(self.columns[name]), f"{origin}: {name!r}"))


@dataclasses.dataclass(frozen=True, repr=False)
class Questions(Sequence[Example]):
    """A sequence of examples, with the rules for grading predictions. A slice is also a `Questions`.

    Attributes:
        examples: The examples, in order.
        name: The name of the file or Task.
        normalize: Is applied to predictions and answers before they are compared.
        scorer: Computes the Task's own metrics.
        needs_log_probs: Whether `scorer` reads the targets' log-probabilities.
        prompt: The Task's prompt, which replaces the model's.
        check_model: Takes a model's tokenizer and training splits. Raises `UserError` if the Task does not suit them.
        selected_indices: The source indices that `select` kept, or None if nothing was selected.
    """

    examples: tuple[Example, ...]
    name: str
    normalize: Normalizer = normalize_squad
    scorer: TaskScorer | None = dataclasses.field(default=None, compare=False)
    needs_log_probs: bool = False
    prompt: str | None = None
    check_model: Callable[[Tokenizer | None, TrainedSplits], None] | None = dataclasses.field(
        default=None, compare=False
    )
    selected_indices: tuple[int, ...] | None = dataclasses.field(default=None, compare=False)

    def __len__(self) -> int:
        return len(self.examples)

    def __iter__(self) -> Iterator[Example]:
        return iter(self.examples)

    @overload
    def __getitem__(self, index: int) -> Example: ...
    @overload
    def __getitem__(self, index: slice) -> "Questions": ...
    def __getitem__(self, index: int | slice) -> "Example | Questions":
        return self.select(range(len(self))[index]) if isinstance(index, slice) else self.examples[index]

    def __repr__(self) -> str:
        return f"Questions({self.name!r}, {len(self):,} examples)"

    @property
    def source_indices(self) -> Sequence[int]:
        """Each example's index in the source that it was selected from."""
        return self.selected_indices or range(len(self))

    @cached_property
    def origins(self) -> list[str]:
        """Each example's location for messages: its `origin`, or else "question N", counted from 1."""
        return [example.origin or f"question {index + 1}" for index, example in enumerate(self)]

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the examples' content, in order. Runs store it, so its serialization must not change."""
        content = [
            [row.question, row.answers, row.target, row.type, row.subject, row.input_ids, row.target_ids]
            for row in self
        ]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()

    def list_prompt_values(self, text: TextCodec) -> list[dict[str, str]]:
        """Returns each example's text for the placeholders of its prompt, which is `prompt` or else that of `text`."""
        names = text.replace_prompt(self.prompt).column_names
        return [
            {name: example.question if example.input_ids else example.get_column_text(name) for name in names}
            for example in self
        ]

    def encode_prompts(self, text: TextCodec) -> list[list[int]]:
        """Returns the token ids of each example in its prompt, which is `prompt` or else that of `text`."""
        return text.replace_prompt(self.prompt).encode_questions(self.list_prompt_values(text))

    def list_keys(self, text: TextCodec) -> list[str]:
        """Returns each example's normalised values for the prompt of `text`. Duplicates have equal keys."""
        return ["\n".join(map(self.normalize, values.values())) for values in self.list_prompt_values(text)]

    def digest_prompt_columns(self, text: TextCodec) -> str | None:
        """Returns the SHA-256 of the columns that the prompt of `text` uses, or None if it uses only the question."""
        if text.replace_prompt(self.prompt).column_names == ("question",):
            return None
        return digest_json([list(values.values()) for values in self.list_prompt_values(text)])

    def select(self, indices: Iterable[int]) -> "Questions":
        """Returns the examples at `indices`, in that order."""
        indices = list(indices)
        source_indices = self.source_indices
        return dataclasses.replace(
            self,
            examples=tuple(self.examples[index] for index in indices),
            selected_indices=tuple(source_indices[index] for index in indices),
        )

    def compute_task_metrics(self, predictions: Sequence[str], target_log_probs: Sequence[float]) -> dict[str, float]:
        """Computes the seqio Task's own metrics over these examples.

        Args:
            predictions: The model's answer to each example.
            target_log_probs: Each target's log-probability, summed over its tokens. seqio calls this the score.

        Returns:
            Each metric's value by name. Empty without a `scorer`.
        """
        if self.scorer is None or not self:
            return {}
        return self.scorer(self.source_indices, predictions, target_log_probs)
