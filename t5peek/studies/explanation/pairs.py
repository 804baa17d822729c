"""Turns questions, with their contrasts and corrupted questions, into the token ids that are explained."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from t5peek.common.arguments import spell_setting
from t5peek.common.errors import UserError
from t5peek.common.input_warnings import warn_about_input
from t5peek.common.step_cache import StepCache
from t5peek.data import Example, Questions
from t5peek.engine.batching import TokenizedExample
from t5peek.engine.model import Model
from t5peek.engine.model_spec import ModelSpec
from t5peek.evaluation.examples import check_examples_fit, tokenize_questions
from t5peek.evaluation.grading import grade_predictions, locate_prediction, warn_if_capped
from t5peek.evaluation.passes import run_cached_pass
from t5peek.evaluation.targets import choose_likeliest_targets
from t5peek.methods.attribution.components import parse_receivers
from t5peek.methods.attribution.paths import list_senders
from t5peek.methods.contrast_pairs import ContrastPair, align_tokens, count_common_prefix
from t5peek.studies.causal_tracing.subjects import find_subject_tokens
from t5peek.studies.explanation.config import MAX_PATCHED_TOKENS, ExplanationSettings
from t5peek.tokenization.tokenizer import Tokenizer

ROLES = ("question", "before subject", "subject", "last subject token", "after subject", "end token")


class PairTexts(NamedTuple):
    """Each question's further texts. A list is empty if the questions have no such column."""

    corrupted_questions: list[str]
    contrasts: list[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExplainedQuestion:
    """One question, ready to be explained.

    Attributes:
        index: Among the questions.
        question: The text, without the prompt.
        corrupted_question: Likewise, or None.
        prediction: The model's own answer.
        pair: The token ids.
        key_position: Of the answer's token whose logit is split by input token and by neuron.
        contrast_ids: By position, the contrast's token whose logit is subtracted there. It has at most one entry.
        roles: One of `ROLES` for each token of the clean question.
        corrupted_roles: The same for the corrupted question.
    """

    index: int
    question: str
    corrupted_question: str | None
    prediction: str
    pair: ContrastPair
    key_position: int
    contrast_ids: dict[int, int]
    roles: list[str]
    corrupted_roles: list[str]


def read_pair_texts(questions: Questions) -> PairTexts:
    """Returns the corrupted questions and the contrasts in the columns of `questions`."""
    contrasts = _read_column(questions, "contrast") or _read_column(questions, "corrupted_answer")
    return PairTexts(_read_column(questions, "corrupted_question"), contrasts)


def check_pairs(model: ModelSpec, questions: Questions, settings: ExplanationSettings) -> list[ContrastPair]:
    """Makes every check that needs no weights.

    Args:
        model: A model or its plan.
        questions: With or without answers.
        settings: Has the methods and the receivers.

    Returns:
        Each question's token ids, with the answer and the contrast as written. Without an answer, that is empty.
    """
    for name in settings.receivers:
        if not list_senders(model.config, parse_receivers(name, model.config)):
            raise UserError(
                f"{spell_setting('receivers')} has {name!r}, which reads only the answer's embeddings, and those are "
                "the same in both runs. Choose a later receiver."
            )
    texts = read_pair_texts(questions)
    examples = tokenize_questions(model, questions, needs_answers=bool(questions[0].answers))
    check_examples_fit(model, examples, gradients=True)
    partners = examples
    if any(texts):
        partners = tokenize_questions(model, _build_partners(questions, texts), needs_answers=bool(texts.contrasts))
        check_examples_fit(model, partners, gradients=True)
    pairs = [
        ContrastPair(
            clean=example.inputs,
            corrupted=partner.inputs if texts.corrupted_questions else (),
            answer=example.target,
            contrast=partner.target if texts.contrasts else (),
        )
        for example, partner in zip(examples, partners, strict=True)
    ]
    for pair, origin in zip(pairs, questions.origins, strict=True):
        _check_pair(pair, origin, settings)
    return pairs


def prepare_questions(
    model: Model, questions: Questions, settings: ExplanationSettings, step_cache: StepCache
) -> list[ExplainedQuestion]:
    """Answers `questions` with `model`, and chooses the wording that `settings` ask for, in steps of `step_cache`."""
    tokenizer = model.text.required_tokenizer
    pairs = check_pairs(model, questions, settings)
    texts = read_pair_texts(questions)
    unknown = [
        origin
        for origin, pair in zip(questions.origins, pairs, strict=True)
        if tokenizer.unknown_id in (*pair.corrupted, *pair.contrast)
    ]
    if unknown:
        warn_about_input("A corrupted question or a contrast has characters outside the model's vocabulary.", unknown)

    inputs = [TokenizedExample(pair.clean) for pair in pairs]
    max_tokens = settings.answer_limit
    outputs = run_cached_pass(
        model, inputs, name="answers", step_cache=step_cache, max_answer_tokens=max_tokens
    ).outputs
    grades = grade_predictions(model, questions, inputs, outputs)
    warn_if_capped(questions, grades, max_tokens)

    def choose_targets(name: str, source: Questions, examples: list[TokenizedExample]) -> list[Sequence[int]]:
        if settings.target == "auto":
            examples = choose_likeliest_targets(model, source, examples, name=name, step_cache=step_cache)
        return [example.target for example in examples]

    if questions[0].answers:
        answers = choose_targets("targets", questions, [TokenizedExample(pair.clean, pair.answer) for pair in pairs])
    else:
        rows = zip(questions, inputs, outputs.answers, strict=True)
        answers = [locate_prediction(model, *row).output_ids for row in rows]
    contrasts: Sequence[Sequence[int]] = [()] * len(pairs)
    if texts.contrasts:
        partners = [TokenizedExample(pair.corrupted or pair.clean, pair.contrast) for pair in pairs]
        contrasts = choose_targets("contrasts", _build_partners(questions, texts), partners)

    explained = []
    for index, (question, origin) in enumerate(zip(questions, questions.origins, strict=True)):
        pair = pairs[index]._replace(answer=answers[index], contrast=contrasts[index])
        _check_pair(pair, origin, settings)
        default_position, contrast_ids = _choose_key_tokens(pair, tokenizer)
        key_position = default_position if settings.position is None else settings.position
        if key_position >= len(pair.answer):
            raise UserError(
                f"{origin}: {spell_setting('position')} is {key_position}, and the answer has {len(pair.answer)} "
                f"tokens: {tokenizer.get_token_labels(pair.answer)!r:.200}. Use a position below that."
            )
        roles, corrupted_roles = _assign_roles(pair, question, tokenizer)
        explained.append(
            ExplainedQuestion(
                index=index,
                question=question.question,
                corrupted_question=texts.corrupted_questions[index] if pair.corrupted else None,
                prediction=grades["prediction"][index],
                pair=pair,
                key_position=key_position,
                contrast_ids=contrast_ids,
                roles=roles,
                corrupted_roles=corrupted_roles,
            )
        )
    return explained


def _read_column(questions: Questions, name: str) -> list[str]:
    texts = [example.get_column_text(name) if name in example.columns else "" for example in questions]
    if any(texts) and not all(texts):
        raise UserError(
            f"{questions.origins[texts.index('')]}: {name} is empty, though other questions have one. Fill it in, or "
            "remove the question."
        )
    return texts if any(texts) else []


def _build_partners(questions: Questions, texts: PairTexts) -> Questions:
    """Returns the corrupted questions, or else the clean ones, with the contrasts as their answers."""
    partners = []
    for index, (example, origin) in enumerate(zip(questions, questions.origins, strict=True)):
        contrasts = tuple(texts.contrasts[index : index + 1])
        partner = Example(
            question=texts.corrupted_questions[index] if texts.corrupted_questions else example.question,
            answers=contrasts,
            target="".join(contrasts),
            is_target_fixed=example.is_target_fixed,
            origin=f"{origin} (corrupted question or contrast)",
            columns=example.columns,
        )
        partners.append(partner)
    return dataclasses.replace(questions, examples=tuple(partners))


def _check_pair(pair: ContrastPair, origin: str, settings: ExplanationSettings) -> None:
    if list(pair.corrupted) == list(pair.clean):
        raise UserError(
            f"{origin}: the corrupted question has the same tokens as the question. Change a word that the answer "
            "depends on."
        )
    if pair.contrast and list(pair.contrast) == list(pair.answer):
        raise UserError(
            f"{origin}: the contrast has the same tokens as the answer. Give another {spell_setting('contrast')} or "
            f"{spell_setting('answer')}; to compare two letter cases, set {spell_setting('target')} to first."
        )
    length = len(pair.corrupted) + max(map(len, pair.targets))
    if pair.corrupted and settings.methods != ("attribution",) and length > MAX_PATCHED_TOKENS:
        raise UserError(
            f"{origin}: the corrupted question and the answer have {length:,} tokens, and activation and path patching "
            f"take at most {MAX_PATCHED_TOKENS}. Shorten them, or set {spell_setting('methods')} to attribution."
        )


def _choose_key_tokens(pair: ContrastPair, tokenizer: Tokenizer) -> tuple[int, dict[int, int]]:
    """Returns the default key position, and `ExplainedQuestion.contrast_ids`."""
    special_ids = {*tokenizer.sentinel_ids, *tokenizer.start_ids}
    start = min(count_common_prefix(pair.answer, pair.contrast), *(len(target) - 1 for target in pair.targets))

    def find_text_token(target: Sequence[int]) -> int:
        """A word can start with a token that is only a space, which says little about the word."""
        has_text = [token not in special_ids and bool(tokenizer.decode([token]).strip()) for token in target[start:]]
        return start + int(np.argmax(has_text))

    position = find_text_token(pair.answer)
    if not pair.contrast:
        return position, {}
    contrast_id = pair.contrast[find_text_token(pair.contrast)]
    if contrast_id == pair.answer[position]:  # only the tokens before it differ
        return start, {start: pair.contrast[start]}
    return position, {position: contrast_id}


def _assign_roles(pair: ContrastPair, question: Example, tokenizer: Tokenizer) -> tuple[list[str], list[str]]:
    """The subject is the span in which the two questions differ, or else that of the subject field."""

    def list_roles(token_ids: Sequence[int], subject: range) -> list[str]:
        roles = ["question"] * len(token_ids)
        if subject.stop:
            roles = ["before subject"] * subject.start + ["subject"] * len(subject)
            roles += ["after subject"] * (len(token_ids) - subject.stop)
        if subject:
            roles[subject[-1]] = "last subject token"
        if token_ids[-1] == tokenizer.special_ids.eos:
            roles[-1] = "end token"
        return roles

    if not pair.corrupted:
        subject = range(0)
        if question.subject:
            subject = find_subject_tokens(pair.clean, question.subject, question.question, tokenizer)
        return list_roles(pair.clean, subject), []
    clean_subject = align_tokens(pair.corrupted, pair.clean).differing
    corrupted_subject = align_tokens(pair.clean, pair.corrupted).differing
    return list_roles(pair.clean, clean_subject), list_roles(pair.corrupted, corrupted_subject)
