"""Best-first search for each prompt's likeliest candidate.

A prefix's probability bounds that of every candidate that starts with it. So once no open prefix is likelier than the
best complete candidate, that candidate is the one that scoring all of them would give.

A softmax over a shortlist of tokens overstates each probability, so it is also a bound. Only the leading candidate
needs the softmax over all tokens, which in a small model costs nearly as much as the decoder.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from jaxtyping import Bool, Int
from scipy import sparse

from t5peek.engine.batching import (
    Batch,
    Buckets,
    TokenizedExample,
    assign_round_robin,
    round_up_length,
    round_up_to_power_of_two,
)
from t5peek.engine.candidate_search.expander import MIN_ROWS, NodeExpander, rank_within_groups
from t5peek.engine.candidate_search.trie import Candidates, Trie
from t5peek.engine.model import Model
from t5peek.engine.process import release_freed_memory
from t5peek.nn.hooks import HookSchedule
from t5peek.nn.masks import Mask

_MAX_POOLED_BATCHES = 4
_MIN_STEP_ROWS = 4 * MIN_ROWS


def find_best_candidates(
    model: Model,
    prompts: Sequence[Sequence[int]],
    candidates: Candidates,
    *,
    mask: Mask | None = None,
    is_allowed: Bool[np.ndarray, "prompts candidates"] | None = None,
    on_finished: Callable[[int], object] = lambda _: None,
) -> Int[np.ndarray, " prompts"]:
    """Finds the likeliest candidate for each prompt.

    Args:
        model: The model.
        prompts: The token ids of each input.
        candidates: The answers to choose from.
        mask: Applied to the model.
        is_allowed: `[prompts, candidates]`, to restrict each prompt to its own candidates.
        on_finished: Called with the number of prompts in each finished pool.

    Returns:
        `[prompts]`, indices into the candidates. Of candidates with equal tokens, the first is returned.
    """
    trie = Trie(candidates, model.config.vocab_size, model.text.special_ids.decoder_start)
    schedule = HookSchedule(model.config, model.place_interventions(mask))
    restrictions: tuple[np.ndarray, ...] = ()
    node_count = trie.size
    if is_allowed is not None:
        is_reachable = (sparse.csr_array(is_allowed) @ trie.ancestors[trie.leaves]).toarray()
        restrictions = is_allowed, is_reachable
        node_count = int(is_reachable.sum(axis=1).max())
    best_candidates = np.zeros(len(prompts), int)
    for pool in _iterate_pools(model, [TokenizedExample(prompt) for prompt in prompts], node_count):
        indices = np.hstack([batch.indices for batch in pool])
        is_filled = indices >= 0
        release_freed_memory()
        pool_restrictions = [restriction[indices] for restriction in restrictions]
        leaders = _search_pool(NodeExpander(model, schedule, pool, trie), trie, is_filled, *pool_restrictions)
        best_candidates[indices[is_filled]] = leaders[is_filled]
        on_finished(int(is_filled.sum()))
    return best_candidates


def _search_pool(
    expander: NodeExpander,
    trie: Trie,
    is_filled: Bool[np.ndarray, "groups examples"],
    is_allowed: Bool[np.ndarray, "groups examples candidates"] | bool = True,
    is_reachable: Bool[np.ndarray, "groups examples nodes"] | bool = True,
) -> Int[np.ndarray, "groups examples"]:
    shape = (*is_filled.shape, trie.size)
    bounds = np.full(shape, -np.inf)  # of the open nodes
    scores = np.full(shape, -np.inf)  # of stopping at a node
    is_exact = np.zeros(shape, bool)  # whether a node's softmax is over all tokens
    # All candidates share the prefix and the root's softmax, so neither affects the ranking.
    bounds[is_filled, trie.root] = 0
    is_exact[..., : trie.root + 1] = True
    groups, examples = np.nonzero(is_filled)
    for node in range(trie.root):
        expander.expand_nodes(groups, examples, np.full(len(groups), node))

    def expand_nodes(groups: np.ndarray, examples: np.ndarray, nodes: np.ndarray) -> None:
        log_probs = expander.expand_nodes(groups, examples, nodes)
        prefix_scores = bounds[groups, examples, nodes]
        bounds[groups, examples, nodes] = -np.inf
        scores[groups, examples, nodes] = prefix_scores + np.logaddexp.reduce(log_probs[:, : trie.stop_count], axis=1)
        rows, children = trie.children[nodes].nonzero()
        bounds[groups[rows], examples[rows], children] = prefix_scores[rows] + log_probs[rows, trie.columns[children]]

    def make_nodes_exact(groups: np.ndarray, examples: np.ndarray, nodes: np.ndarray) -> None:
        log_masses = expander.compute_shortlist_mass(groups, examples, nodes)
        is_exact[groups, examples, nodes] = True
        rows, descendants = trie.descendants[nodes].nonzero()
        for values in (bounds, scores):
            np.add.at(values, (groups[rows], examples[rows], descendants), log_masses[rows])

    while True:
        candidate_scores = np.where(is_allowed, scores[..., trie.leaves], -np.inf)
        leaders = candidate_scores.argmax(axis=-1)
        best_scores = np.take_along_axis(candidate_scores, leaders[..., None], axis=-1)
        could_lead = (bounds > best_scores) & is_reachable
        groups, examples = np.nonzero(is_filled & ~could_lead.any(axis=-1))
        rows, nodes = trie.ancestors[trie.leaves[leaders[groups, examples]]].nonzero()
        leading_nodes = np.array([groups[rows], examples[rows], nodes])
        inexact_nodes = leading_nodes[:, ~is_exact[tuple(leading_nodes)]]
        if inexact_nodes.shape[1] > could_lead.sum():  # whichever operation fills more rows
            make_nodes_exact(*inexact_nodes)
        elif could_lead.any():
            expand_nodes(*_select_nodes(bounds, could_lead, np.isfinite(best_scores[..., 0]), expander.max_rows))
        else:
            return leaders


def _select_nodes(
    bounds: np.ndarray, could_lead: np.ndarray, has_candidate: np.ndarray, max_rows: int
) -> tuple[np.ndarray, ...]:
    """Returns one step's nodes: every example's best open node before any example's second best."""
    groups, examples, nodes = np.nonzero(could_lead)
    flat_examples = groups * bounds.shape[1] + examples
    order = np.lexsort((-bounds[could_lead], flat_examples))
    ranks = np.empty(len(order), int)
    ranks[order] = rank_within_groups(flat_examples[order])
    # Once an example has a complete candidate, the better half of the nodes that beat it is nearly always needed.
    open_counts = could_lead.sum(axis=-1)
    required_count = int(np.where(has_candidate, (open_counts + 1) // 2, open_counts > 0).sum(axis=-1).max())
    # Rounded down to a power of two, so that the step is full.
    row_count = min(max(round_up_to_power_of_two(required_count + 1) // 2, _MIN_STEP_ROWS), max_rows)
    order = np.lexsort((ranks, groups))
    selected = order[rank_within_groups(groups[order]) < row_count]
    return groups[selected], examples[selected], nodes[selected]


def _iterate_pools(model: Model, examples: list[TokenizedExample], node_count: int) -> Iterator[list[Batch]]:
    """Yields batches to search together, because one has too few examples to fill the rows of a step."""
    planner = model.memory_planner
    # At worst, every node of every example gets a slot.
    max_examples = max(planner.free_bytes // (4 * node_count * planner.cached_token_bytes), 1)
    batches = _iterate_prompt_batches(model, examples, max_examples)
    for (_, slot_count, length), group in itertools.groupby(batches, lambda b: b.inputs.layout.token_mask.shape):
        # A pool's keys and values exist twice while they are concatenated, next to one batch's working memory.
        fitting_examples = min(planner.free_bytes // (8 * length * planner.cached_token_bytes), max_examples)
        pool_size = max(min(_MAX_POOLED_BATCHES, fitting_examples // slot_count), 1)
        yield from map(list, itertools.batched(group, pool_size))


def _iterate_prompt_batches(model: Model, examples: list[TokenizedExample], max_examples: int) -> Iterator[Batch]:
    """Yields long prompts first. A shape depends only on its longest prompt, so lists of prompts share programs."""
    planner = model.memory_planner
    group_count = model.batcher.group_count
    order = np.array(sorted(range(len(examples)), key=lambda index: (-len(examples[index].inputs), examples[index])))
    lengths = np.array([len(examples[index].inputs) for index in order])
    useful_tokens = 4 * round_up_to_power_of_two(int(lengths.sum()) // group_count // 4)
    start = 0
    while start < len(order):
        length = max(round_up_length(int(lengths[start])), 12)
        planner.check_fits_in_memory(length, gradients=False)
        budget = min(planner.choose_batch_tokens(length), max_examples * length)
        token_count = max(min(budget // 32 * 32, useful_tokens), length)
        slot_count = max(4 * token_count // (3 * length), 1)  # the next shorter length is at least 2/3 of this one
        first_group_lengths = lengths[start::group_count][:slot_count]
        filled_slot_count = int(np.searchsorted(first_group_lengths.cumsum(), token_count, "right"))
        members = order[start : start + group_count * filled_slot_count]
        assignment = assign_round_robin(members, (1, group_count, slot_count))
        yield from model.batcher.build_batches(examples, assignment, Buckets.fix_sizes(length, token_count))
        start += len(members)
