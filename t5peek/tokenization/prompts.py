"""From questions to prompts and token ids, and back to text."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from t5peek.common.arguments import spell_setting
from t5peek.common.errors import UserError
from t5peek.tokenization.limits import DEFAULT_MAX_INPUT_TOKENS
from t5peek.tokenization.sentinels import replace_mask_token
from t5peek.tokenization.tokenizer import T5_SPECIAL_IDS, SpecialIds, Tokenizer

PLACEHOLDER = "{question}"
_PLACEHOLDER = re.compile(r"""\{([^{}"'\n]*\w[^{}"'\n]*)\}""")  # braces around quotes are JSON, and are kept as text

PromptValues = str | Mapping[str, str]  # a question, or the text of each column that a prompt names


def normalize_column_name(name: str) -> str:
    """Returns `name` in lower case and with single spaces, which is how column names are compared."""
    return " ".join(name.lower().split())


def check_placeholders(prompt: object) -> None:
    """Raises `UserError` if `prompt` has braces that name no column, which the model would read as text."""
    if not isinstance(prompt, str):
        return
    for placeholder in re.findall(r"""\{+[^{}"']*\}+""", prompt):
        if not _PLACEHOLDER.fullmatch(placeholder):
            raise UserError(
                f"{spell_setting('prompt')} has the placeholder {placeholder}, which names no column. "
                f"Write a column's name in single braces, as in {PLACEHOLDER}."
            )


@dataclasses.dataclass(frozen=True)
class TextCodec:
    """A model's tokenizer and prompt. It is `model.text`.

    Attributes:
        tokenizer: None if the checkpoint has no vocabulary file.
        prompt: A template with `{question}`, or the names of other columns, in braces.
        prefix: The text that fine-tuning put before every input, including those of a seqio Task.
        checkpoint_special_ids: The special ids of a model that has no tokenizer.
        max_input_tokens: A longer input is rejected.
    """

    tokenizer: Tokenizer | None
    prompt: str = PLACEHOLDER
    prefix: str = ""
    checkpoint_special_ids: SpecialIds = T5_SPECIAL_IDS
    max_input_tokens: int = DEFAULT_MAX_INPUT_TOKENS

    def __post_init__(self) -> None:
        if not isinstance(self.prompt, str) or not self.column_names:
            raise UserError(
                f"{spell_setting('prompt')} must contain {PLACEHOLDER} or another column, as in "
                f"'nq question: {PLACEHOLDER}'; got {self.prompt!r}."
            )

    @functools.cached_property
    def column_names(self) -> tuple[str, ...]:
        """The distinct names in the prompt's placeholders, normalised and in order."""
        return tuple(dict.fromkeys(map(normalize_column_name, _PLACEHOLDER.findall(self.prompt))))

    @property
    def template(self) -> str:
        """The model's input text, with the placeholders unfilled."""
        return self._add_prefix(replace_mask_token(self.prompt, self.tokenizer))

    @property
    def required_tokenizer(self) -> Tokenizer:
        """The tokenizer. Raises `UserError` if there is none."""
        if self.tokenizer is None:
            raise UserError(
                f"This checkpoint has no tokenizer. Set {spell_setting('vocabulary')} to its tokenizer.json or "
                "spiece.model, such as hf://google-t5/t5-small/spiece.model."
            )
        return self.tokenizer

    @property
    def special_ids(self) -> SpecialIds:
        """The tokenizer's special ids, or the checkpoint's if there is no tokenizer."""
        return self.checkpoint_special_ids if self.tokenizer is None else self.tokenizer.special_ids

    def replace_prompt(self, prompt: str | None) -> "TextCodec":
        """Returns a copy with `prompt`, or with the same prompt if that is None."""
        return dataclasses.replace(self, prompt=prompt or self.prompt)

    def fill_prompt(self, question: PromptValues) -> str:
        """Returns the model's input text for `question`. Raises `UserError` if it has no text for a placeholder."""
        items = [("question", question)] if isinstance(question, str) else question.items()
        values = {normalize_column_name(str(name)): value for name, value in items}
        missing_names = [name for name in self.column_names if not isinstance(values.get(name), str)]
        if missing_names:
            raise UserError(
                f"{spell_setting('prompt')} has the placeholder {{{missing_names[0]}}}, and {question!r:.60} has no "
                "text for it. Give each question as a dictionary with that key, or remove the placeholder."
            )
        # One pass, so that braces within a value are never filled.
        text = _PLACEHOLDER.sub(lambda match: values[normalize_column_name(match[1])], self.prompt)
        return self._add_prefix(replace_mask_token(text, self.tokenizer))

    def _add_prefix(self, text: str) -> str:
        return f"{self.prefix} {text}" if self.prefix else text

    def encode(self, texts: Iterable[str]) -> list[list[int]]:
        """Tokenises text, without applying the prompt.

        Args:
            texts: A list of strings.

        Returns:
            The token ids of each, with the end token.
        """
        return self.required_tokenizer.encode(_list_texts(texts))

    def encode_questions(self, questions: Iterable[PromptValues]) -> list[list[int]]:
        """Returns the token ids of each of `questions` in the prompt, with the end token."""
        return self.encode([self.fill_prompt(question) for question in _list_texts(questions, (str, Mapping))])

    def decode(self, rows: Iterable[Iterable[int]]) -> list[str]:
        """Converts token ids to text.

        Args:
            rows: Rows of token ids, which may differ in length.

        Returns:
            The text of each row, up to its end token.
        """
        arrays = [np.asarray(row) for row in rows]
        if not all(row.ndim == 1 and (row.dtype.kind in "iu" or not row.size) and (row >= 0).all() for row in arrays):
            raise UserError("Give rows of token ids, such as [[363, 19, 1]].")
        return [self.required_tokenizer.decode(row.tolist()) for row in arrays]


def _list_texts(texts: Iterable[Any], item_types: tuple[type, ...] = (str,)) -> list[Any]:
    # Iterating a dictionary or a DataFrame gives its keys.
    is_scalar_or_table = isinstance(texts, str | Mapping) or hasattr(texts, "columns")
    items: list[Any] = list(texts) if isinstance(texts, Iterable) and not is_scalar_or_table else [None]
    if not all(isinstance(item, item_types) for item in items):
        raise UserError('Give the texts as a list of strings, such as ["What is the capital of Japan?"].')
    return items
