"""Chooses the text of each question's answer that the loss is computed on."""

import functools
import itertools
import re
import string
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from t5peek.common.progress import create_progress_bar
from t5peek.common.step_cache import Arrays, StepCache
from t5peek.data import Example, Questions
from t5peek.engine.batching import TokenizedExample
from t5peek.engine.candidate_search.search import find_best_candidates
from t5peek.engine.candidate_search.trie import Candidates
from t5peek.engine.model import Model
from t5peek.evaluation.passes import EXAMPLES_PER_STEP, run_cached_pass
from t5peek.tokenization.limits import ANSWER_TOKENS_CEILING, check_answer_length
from t5peek.tokenization.sentinels import find_cloze_sentinel, list_stop_ids
from t5peek.tokenization.tokenizer import Tokenizer

_LOWERCASE_IN_TITLES = re.compile(r"(?<= )(A|An|And|At|By|Da|De|For|In|Of|On|The|To|Van|Von)(?= )")
_MAX_SEARCH_QUESTIONS = 256
_MAX_SEARCH_ENTRIES = 2**22  # questions times trie nodes, the size of a search's arrays on the host

_Variants = list[tuple[int, ...]]  # token ids, without the token that ends them


def list_letter_cases(answer: str) -> set[str]:
    """Returns `answer` as written, and five forms that do not depend on how it is written."""
    lower = answer.lower()
    title = _LOWERCASE_IN_TITLES.sub(lambda word: word[0].lower(), string.capwords(lower))
    return {answer, lower, lower.upper(), lower.capitalize(), lower.title(), title}


def choose_likeliest_aliases(
    model: Model, questions: Questions, examples: Sequence[TokenizedExample], *, name: str, step_cache: StepCache
) -> list[TokenizedExample]:
    """Returns `examples` with the likeliest accepted answer, as written, as each target. `name` names the steps."""
    question_indices, candidates = [], []
    for index, (question, example) in enumerate(zip(questions, examples, strict=True)):
        # Sorted, so that a tie does not depend on the order of the answers.
        for token_ids in model.text.encode(sorted(set(question.answers))):
            check_answer_length(token_ids, f"{question.origin or question.question}: an answer")
            question_indices.append(index)
            candidates.append(TokenizedExample(example.inputs, token_ids))
    log_probs = run_cached_pass(model, candidates, name=name, step_cache=step_cache).outputs.log_probs
    return [candidates[index] for index in pd.Series(log_probs).groupby(np.array(question_indices)).idxmax()]


def choose_likeliest_targets(
    model: Model, questions: Questions, examples: Sequence[TokenizedExample], *, name: str, step_cache: StepCache
) -> list[TokenizedExample]:
    """Returns `examples` with the likeliest letter case of any accepted answer as each target that is not fixed."""
    result = list(examples)
    for step_indices in itertools.batched(range(len(examples)), EXAMPLES_PER_STEP):
        indices = [index for index in step_indices if not questions[index].is_target_fixed]
        if not indices:
            continue
        inputs = [examples[index].inputs for index in indices]
        search = functools.partial(_search_targets, model, [questions[index] for index in indices], inputs)
        arrays = step_cache.get_or_compute(f"{name}-{step_indices[0]}", search, phase="choosing targets")
        for index, target in zip(indices, np.split(arrays["ids"], arrays["lengths"].cumsum()[:-1]), strict=True):
            result[index] = TokenizedExample(examples[index].inputs, target.tolist())
    return result


def _search_targets(model: Model, questions: Sequence[Example], inputs: Sequence[Sequence[int]]) -> Arrays:
    tokenizer = model.text.required_tokenizer
    sentinels = [find_cloze_sentinel(tokenizer, token_ids) for token_ids in inputs]
    variants = [_encode_variants(tokenizer, *pair) for pair in zip(questions, sentinels, strict=True)]
    targets: list[list[int]] = [[] for _ in questions]
    with create_progress_bar("choosing targets", len(questions)) as progress:
        for sentinel in dict.fromkeys(sentinels):
            members = [index for index in range(len(questions)) if sentinels[index] == sentinel]
            members.sort(key=lambda index: (len(inputs[index]), list(inputs[index]), variants[index]))
            stop_ids = list_stop_ids(tokenizer, sentinel)
            for chunk in _split_into_searches(members, variants):
                token_ids = sorted({variant for index in chunk for variant in variants[index]})
                columns = {variant: column for column, variant in enumerate(token_ids)}
                is_allowed = np.zeros((len(chunk), len(token_ids)), bool)
                for row, index in enumerate(chunk):
                    is_allowed[row, [columns[variant] for variant in variants[index]]] = True
                best_columns = find_best_candidates(
                    model,
                    [inputs[index] for index in chunk],
                    Candidates(token_ids, [], stop_ids),
                    is_allowed=is_allowed,
                    on_finished=progress.update,
                )
                for index, column in zip(chunk, best_columns, strict=True):
                    stop_id = stop_ids[0] if sentinel in token_ids[column] else tokenizer.special_ids.eos
                    targets[index] = [*token_ids[column], stop_id]
    return {"ids": np.concatenate(targets).astype(np.int32), "lengths": np.array(list(map(len, targets)))}


def _encode_variants(tokenizer: Tokenizer, example: Example, sentinel: int | None) -> _Variants:
    texts = [text for answer in example.answers for text in list_letter_cases(answer)]
    variants = {tuple(ids) for ids in tokenizer.encode_content(texts) if len(ids) + 1 < ANSWER_TOKENS_CEILING}
    variants = variants or {tuple(tokenizer.encode_content([example.target])[0])}
    # The unknown token stands for any character, so its probability says nothing about this answer.
    variants = {ids for ids in variants if tokenizer.unknown_id not in ids} or variants
    if sentinel is not None:  # a pretrained T5 repeats it before the answer, and a fine-tuned one does not
        variants |= {(sentinel, *ids) for ids in variants if sentinel not in ids}
    return sorted((*tokenizer.start_ids, *ids) for ids in variants)


def _split_into_searches(members: Sequence[int], variants: Sequence[_Variants]) -> Iterator[list[int]]:
    chunk: list[int] = []
    token_count = 0
    for index in members:
        own_count = sum(map(len, variants[index]))
        if len(chunk) == _MAX_SEARCH_QUESTIONS or len(chunk) * (token_count + own_count) > _MAX_SEARCH_ENTRIES:
            yield chunk
            chunk = []
            token_count = 0
        chunk.append(index)
        token_count += own_count
    yield chunk
