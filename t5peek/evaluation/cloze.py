"""Asks a model for a fact's object through a pattern, and takes the likeliest of the relation's objects."""

import functools
from collections.abc import Sequence

import numpy as np

from t5peek.common.arguments import spell_setting
from t5peek.common.errors import UserError
from t5peek.common.progress import create_progress_bar
from t5peek.common.step_cache import Arrays, StepCache
from t5peek.data.relations import OBJECT_PLACEHOLDER, Relation, fill_pattern
from t5peek.engine.candidate_search.search import find_best_candidates
from t5peek.engine.candidate_search.trie import Candidates
from t5peek.engine.model import Model
from t5peek.evaluation.coverage import check_readable, check_texts
from t5peek.evaluation.passes import EXAMPLES_PER_STEP
from t5peek.tokenization.limits import check_input_length
from t5peek.tokenization.pipeline_tokenizer import ByteTokenizer
from t5peek.tokenization.prompts import TextCodec
from t5peek.tokenization.sentinels import check_sentinel_count, list_stop_ids

Query = tuple[str, str]  # a subject and a pattern
MAX_OBJECT_TOKENS = 60
MAX_OBJECT_BYTES = 250  # for ByT5


def encode_queries(text: TextCodec, queries: Sequence[Query]) -> list[list[int]]:
    """Returns the token ids of `queries`. `[Y]` becomes a sentinel; a pattern without it goes into the prompt."""
    filled = [fill_pattern(pattern, subject, " <extra_id_0>") for subject, pattern in queries]
    if any(OBJECT_PLACEHOLDER in pattern for _, pattern in queries):
        remedy = f"Set {spell_setting('patterns')} to patterns that are questions, without {OBJECT_PLACEHOLDER}."
        check_sentinel_count(text.required_tokenizer, 1, f"A pattern with {OBJECT_PLACEHOLDER}", remedy)
    filled = [sentence.replace("  <extra_id_0>", " <extra_id_0>").lstrip() for sentence in filled]  # bytes keep spaces
    inputs = [
        sentence if OBJECT_PLACEHOLDER in pattern else text.fill_prompt(sentence)
        for sentence, (_, pattern) in zip(filled, queries, strict=True)
    ]
    encoded = text.encode(inputs)
    longest = max(range(len(queries)), key=lambda index: len(encoded[index]))
    check_input_length(encoded[longest], f"{filled[longest]!r:.60}", text.max_input_tokens)
    return encoded


def encode_objects(text: TextCodec, objects: Sequence[str], *, is_cloze: bool) -> Candidates:
    """Returns `objects` as candidates: the span of the first sentinel if `is_cloze`, and otherwise the whole output."""
    tokenizer = text.required_tokenizer
    token_ids = tokenizer.encode_content(objects)
    max_tokens = MAX_OBJECT_BYTES if isinstance(tokenizer, ByteTokenizer) else MAX_OBJECT_TOKENS
    for name, ids in zip(objects, token_ids, strict=True):
        if not 0 < len(ids) <= max_tokens:
            raise UserError(f"The object {name!r:.60} has {len(ids)} tokens. Give one of 1 to {max_tokens}.")
    sentinel = tokenizer.sentinel_ids[0] if is_cloze else None
    prefix_ids = [*tokenizer.start_ids, *([] if sentinel is None else [sentinel])]
    return Candidates(token_ids, prefix_ids, list_stop_ids(tokenizer, sentinel))


def check_relations(text: TextCodec, relations: Sequence[Relation]) -> str:
    """Checks that the model can read the relations, without tokenising every filled pattern.

    Args:
        text: The model's tokenizer and prompt.
        relations: The relations to check.

    Returns:
        A sentence that counts the subjects, objects and patterns with unknown tokens.

    Raises:
        UserError: A text is too long, or most of a relation's texts are unreadable.
    """
    tokenizer = text.required_tokenizer
    all_texts: dict[str, list[str]] = {"subjects": [], "objects": [], "patterns": []}
    for relation in relations:
        patterns = relation.patterns + relation.anti_patterns
        own_texts = (relation.subjects, relation.objects, [fill_pattern(pattern, "", "") for pattern in patterns])
        for kind, texts in zip(all_texts, own_texts, strict=True):
            check_readable(tokenizer, texts, f"{kind} of the relation {relation.name!r}")
            all_texts[kind] += texts
        encode_objects(text, relation.objects, is_cloze=False)
        longest_subject = relation.subjects[np.argmax([len(ids) for ids in text.encode(relation.subjects)])]
        encode_queries(text, [(longest_subject, pattern) for pattern in patterns])
    counts = [
        f"{check_texts(tokenizer, texts, kind):,} of {len(set(texts)):,} {kind}" for kind, texts in all_texts.items()
    ]
    return f"{', '.join(counts)} have unknown tokens"


def predict_objects(
    model: Model,
    queries_by_relation: Sequence[tuple[Relation, Sequence[Query]]],
    *,
    name: str,
    step_cache: StepCache,
) -> list[dict[Query, str]]:
    """Predicts the object of each query.

    Args:
        model: The model.
        queries_by_relation: Each relation, whose objects are the candidates, with its queries.
        name: The start of the steps' names.
        step_cache: Stores the steps.

    Returns:
        For each relation, the likeliest object by query.
    """
    total = sum(len(set(queries)) for _, queries in queries_by_relation)
    predictions: list[dict[Query, str]] = [{} for _ in queries_by_relation]
    with create_progress_bar(name, total, "prompt") as progress:

        def search_objects(objects: Sequence[str], queries: list[Query], is_cloze: bool) -> Arrays:
            candidates = encode_objects(model.text, objects, is_cloze=is_cloze)
            prompts = encode_queries(model.text, queries)
            indices = find_best_candidates(model, prompts, candidates, on_finished=progress.update)
            return {"chosen": indices.astype(np.int32)}

        for relation_index, (relation, all_queries) in enumerate(queries_by_relation):
            for kind, is_cloze in (("cloze", True), ("question", False)):
                queries = sorted({query for query in all_queries if (OBJECT_PLACEHOLDER in query[1]) == is_cloze})
                for start in range(0, len(queries), EXAMPLES_PER_STEP):
                    members = queries[start : start + EXAMPLES_PER_STEP]
                    finished_count = progress.n + len(members)
                    compute = functools.partial(search_objects, relation.objects, members, is_cloze)
                    step_name = f"{name}-{relation_index}-{kind}-{start}"
                    indices = step_cache.get_or_compute(step_name, compute, phase="predicting")["chosen"]
                    progress.update(finished_count - progress.n)  # a stored step reports no progress of its own
                    for query, index in zip(members, indices, strict=True):
                        predictions[relation_index][query] = relation.objects[index]
    return predictions
