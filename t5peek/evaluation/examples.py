"""From questions to the engine's tokenised examples."""

from t5peek.common.arguments import spell_setting
from t5peek.common.errors import UserError
from t5peek.data import Questions
from t5peek.engine.batching import TokenizedExample, get_lengths, round_up_length
from t5peek.engine.model_spec import ModelSpec
from t5peek.tokenization.limits import check_answer_length, check_input_length
from t5peek.tokenization.sentinels import SENTINEL_PREFIX


def tokenize_questions(
    model: ModelSpec, questions: Questions, *, needs_answers: bool, is_evaluated: bool = True
) -> list[TokenizedExample]:
    """Tokenises and validates questions.

    Args:
        model: A model or its plan.
        questions: They are put into their own prompt, or else the model's.
        needs_answers: Whether every question must have an answer, and a backward pass must fit.
        is_evaluated: False for questions that are only scored or trained on, which the model may have been trained on.

    Returns:
        One example for each question. It has a target if `needs_answers`, or if a Task's metrics need one.

    Raises:
        UserError: A question lacks an answer, is too long or is ambiguous, or the device is too small.
    """
    if not questions:
        raise UserError("There are no questions.")
    if questions.check_model:
        questions.check_model(model.text.tokenizer, model.trained_on if is_evaluated else ())
    has_targets = needs_answers or questions.needs_log_probs
    text = model.text
    prompt_ids = questions.encode_prompts(text)
    target_ids = text.encode([example.target if has_targets else "" for example in questions])
    sentinel_ids = text.required_tokenizer.sentinel_ids
    prefix_ids = text.required_tokenizer.encode_content([text.prefix])[0]
    examples = []
    for example, origin, inputs, target in zip(questions, questions.origins, prompt_ids, target_ids, strict=True):
        if needs_answers and not example.answers:
            raise UserError(
                f"{origin}: this question has no answer. This study needs one, in a column named answer or set in "
                f"{spell_setting('columns')}. Pruning and scoring also run without answers, with "
                f"{spell_setting('metrics')} set to agreement or agreement_chrf."
            )
        has_plain_answer = example.answers and not any(SENTINEL_PREFIX in answer for answer in example.answers)
        if has_plain_answer and not example.input_ids and sum(token in sentinel_ids for token in inputs) > 1:
            raise UserError(
                f"{origin}: this question has several sentinels, and its answer does not say which it fills. "
                "Keep one sentinel, or write the answer as '<extra_id_0> first <extra_id_1> second'."
            )
        tokenized = TokenizedExample(
            inputs=[*prefix_ids, *example.input_ids] if example.input_ids else inputs,
            target=(example.target_ids or target) if has_targets else (),
        )
        check_input_length(tokenized.inputs, f"{origin}: the question", text.max_input_tokens)
        check_answer_length(tokenized.target, f"{origin}: the answer")
        examples.append(tokenized)
    check_examples_fit(model, examples, gradients=needs_answers)
    return examples


def check_examples_fit(model: ModelSpec, examples: list[TokenizedExample], *, gradients: bool) -> None:
    """Raises `UserError` unless the longest of `examples` fits a device of `model`, with or without `gradients`."""
    length = sum(round_up_length(int(longest)) for longest in get_lengths(examples).max(axis=0))
    model.memory_planner.check_fits_in_memory(length, gradients=gradients)
