"""The objective `lambda * Lc + L_denoising` of Elazar et al. (2021), and its training data."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from t5peek.common.arguments import spell_setting
from t5peek.common.constants import MANY_TO_MANY_RELATIONS
from t5peek.common.errors import UserError
from t5peek.common.hashing import hash_content
from t5peek.data.relations import OBJECT_PLACEHOLDER, Fact, Relation
from t5peek.engine.batching import (
    Batch,
    Batcher,
    Buckets,
    TokenizedExample,
    get_lengths,
    round_up_to_bucket,
    round_up_to_power_of_two,
)
from t5peek.engine.candidate_search.trie import Candidates
from t5peek.engine.memory import MemoryPlanner
from t5peek.engine.sharding import shard_batch
from t5peek.engine.teacher_forcing import run_forward
from t5peek.engine.training import DropoutHookFactory, Loss
from t5peek.evaluation.cloze import encode_objects, encode_queries
from t5peek.nn.layers import ResidualStream
from t5peek.nn.layout import Layout, take_rows
from t5peek.nn.network import T5, Unembedding
from t5peek.studies.finetuning.config import FinetuneSettings
from t5peek.studies.finetuning.sampling import TrainingSampler
from t5peek.tokenization.prompts import TextCodec


class Paraphrases(NamedTuple):
    """One fact under several patterns.

    Attributes:
        prompts: The input token ids for each pattern.
        candidates: The same objects for each pattern, of which the first is the true one.
    """

    prompts: Sequence[Sequence[int]]
    candidates: Sequence[Candidates]


def hold_out_relations(
    relations: Sequence[Relation], train_relations: Sequence[Relation] | None, *, seed: int
) -> tuple[list[Relation], list[Relation]]:
    """Makes the evaluated and the trained relations disjoint.

    Args:
        relations: Those that have two patterns or more and are not many-to-many can be evaluated.
        train_relations: The relations to train on. None takes half of those that can be evaluated.
        seed: Of that split.

    Returns:
        The relations to evaluate on, and those to train on.
    """
    usable = [
        relation
        for relation in relations
        if len(relation.patterns) > 1 and relation.name.upper() not in MANY_TO_MANY_RELATIONS
    ]
    shuffled = sorted(usable, key=lambda relation: hash_content(seed, relation.name))
    trained = list(train_relations or shuffled[: len(usable) // 2])
    trained_names = {relation.name for relation in trained}
    evaluated = [relation for relation in usable if relation.name not in trained_names]
    if not (trained and evaluated):
        raise UserError(
            "This needs relations to train on and others to evaluate on, with two or more patterns each. "
            f"Give more relations, or fewer in {spell_setting('train_relations')}."
        )
    return evaluated, trained


def create_consistency_sampler(
    relations: Sequence[Relation], text: TextCodec, settings: FinetuneSettings, *, weight: float
) -> TrainingSampler:
    """Creates a sampler of facts, which draws new patterns and candidates each time that it yields a fact.

    Args:
        relations: The relations to train on.
        text: The model's tokenizer and prompt.
        settings: The seed, and the numbers of patterns and candidates.
        weight: Lambda.

    Returns:
        A sampler of `Paraphrases`.
    """

    def create_example(item: tuple[Relation, Fact], generator: np.random.Generator) -> Paraphrases:
        def draw_texts(texts: Sequence[str], count: int) -> list[str]:
            return [texts[index] for index in generator.permutation(len(texts))[:count]]

        relation, fact = item
        patterns = draw_texts(sorted(relation.patterns), settings.paraphrases)
        false_objects = [name for name in relation.objects if name != fact.object]
        objects = [fact.object, *draw_texts(false_objects, settings.candidates - 1)]
        return Paraphrases(
            encode_queries(text, [(fact.subject, pattern) for pattern in patterns]),
            [encode_objects(text, objects, is_cloze=OBJECT_PLACEHOLDER in pattern) for pattern in patterns],
        )

    sorted_relations = sorted(relations, key=lambda relation: relation.name)
    items = [(relation, fact) for relation in sorted_relations for fact in sorted(relation.facts)]
    objective = functools.partial(build_consistency_losses, weight=weight)
    return TrainingSampler(items, create_example, settings.seed, objective)


def build_consistency_losses(
    facts: Sequence[Paraphrases], batcher: Batcher, planner: MemoryPlanner, *, weight: float
) -> Iterator[Loss]:
    """An `Objective`. Each group of devices takes one fact at a time, and encodes a prompt once for all candidates.

    Args:
        facts: The examples of one step.
        batcher: Builds the batches.
        planner: Checks that one fact fits a device.
        weight: Lambda.

    Yields:
        Terms whose sum is `weight` times the mean of the facts' Lc, plus the mean token cross-entropy of their objects.
    """
    examples, indices = _flatten_candidates(facts, batcher.group_count)
    batch_count, group_count, pattern_count, candidate_count = indices.shape
    lengths = get_lengths(examples)
    target_lengths = np.where(indices >= 0, lengths[indices, 1], 0)
    input_length = _round_length(int(lengths[:, 0].max()))
    token_count = pattern_count * input_length + _round_token_count(int(target_lengths.sum(axis=(2, 3)).max()))
    remedy = f"Lower {spell_setting('candidates')} or {spell_setting('paraphrases')}."
    planner.check_tokens_fit(token_count, input_length, remedy)

    term_weights = np.array([weight / len(facts), 1 / target_lengths[..., 0].sum()], np.float32)
    eos_id = batcher.special_ids.eos
    stop_sentinel = next((example.target[-1] for example in examples if example.target[-1] != eos_id), -1)
    prompt_rows = shard_batch(np.tile(np.arange(pattern_count).repeat(candidate_count), (group_count, 1)), batcher.mesh)

    def compute_loss(prompts: Batch, candidates: Batch, network: T5, create_dropout: DropoutHookFactory) -> Array:
        layout = candidates.decoder_layout
        schedule = create_dropout(prompts.inputs.layout, layout)
        cross_cache = take_rows(run_forward(network, prompts, schedule).cross_cache, prompt_rows)
        states = run_forward(network, candidates, schedule, cross_cache).states
        log_probs = _score_candidates(network.unembedding, states, candidates.targets, layout, stop_sentinel, eos_id)
        is_filled = shard_batch(candidates.indices.reshape(indices.shape[1:]) >= 0, batcher.mesh)
        return _combine_terms(log_probs, is_filled, term_weights)

    prompt_examples = [TokenizedExample(example.inputs) for example in examples]
    prompt_batches = batcher.build_batches(prompt_examples, indices[..., 0], Buckets(_round_length))
    assignment = indices.reshape(batch_count, group_count, -1)
    candidate_batches = batcher.build_batches(examples, assignment, Buckets(_round_length, _round_token_count))
    for batches in zip(prompt_batches, candidate_batches, strict=True):
        yield functools.partial(compute_loss, *batches)


def _round_length(length: int) -> int:
    return max(round_up_to_power_of_two(length), 8)


def _round_token_count(token_count: int) -> int:
    return round_up_to_bucket(token_count, per_doubling=2, multiple_of=64)


def _flatten_candidates(
    facts: Sequence[Paraphrases], group_count: int
) -> tuple[list[TokenizedExample], Int[np.ndarray, "batches groups patterns candidates"]]:
    """Returns an example for each fact, pattern and candidate, and their indices, in which -1 is an empty slot."""
    pattern_count = max(len(fact.prompts) for fact in facts)
    candidate_count = max(len(fact.candidates[0].token_ids) for fact in facts)
    indices = np.full((math.ceil(len(facts) / group_count) * group_count, pattern_count, candidate_count), -1)
    examples: list[TokenizedExample] = []
    for fact_index, fact in enumerate(facts):
        for pattern_index, prompt in enumerate(fact.prompts):
            object_ids, prefix_ids, stop_ids = fact.candidates[pattern_index]
            indices[fact_index, pattern_index, : len(object_ids)] = len(examples) + np.arange(len(object_ids))
            examples += [TokenizedExample(prompt, [*prefix_ids, *ids, stop_ids[0]]) for ids in object_ids]
    return examples, indices.reshape(-1, group_count, pattern_count, candidate_count)


@jax.jit(static_argnames="eos_id")
def _score_candidates(
    unembedding: Unembedding, states: ResidualStream, targets: Array, layout: Layout, sentinel_id: int, eos_id: int
) -> Float[Array, "groups examples"]:
    """Returns each target's log-probability. As in the search, the end token may replace the closing sentinel."""
    logits = unembedding(states, layout)
    target_logits = jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
    target_logits = jnp.where(targets == sentinel_id, jnp.logaddexp(target_logits, logits[..., eos_id]), target_logits)
    return layout.unpack_masked(target_logits - jax.nn.logsumexp(logits, axis=-1)).sum(axis=-1)


@jax.jit
def _combine_terms(
    log_probs: Array, is_filled: Bool[Array, "groups patterns candidates"], term_weights: Float[Array, " 2"]
) -> Array:
    log_probs = log_probs.reshape(is_filled.shape)
    log_q = jnp.where(is_filled, jax.nn.log_softmax(jnp.where(is_filled, log_probs, -1e30)), 0)
    q = jnp.exp(log_q) * is_filled
    # Lc: the KL divergence, summed over ordered pairs of patterns, which covers both directions of each pair.
    consistency_loss = (q[:, :, None] * (log_q[:, :, None] - log_q[:, None]) * is_filled[:, None]).sum()
    denoising_loss = -log_probs[..., 0].sum()
    return term_weights[0] * consistency_loss + term_weights[1] * denoising_loss
