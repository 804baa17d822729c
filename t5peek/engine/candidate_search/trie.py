"""Candidate answers, as a trie of their tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from t5peek.engine.batching import round_up_to_power_of_two

COMMON_TOKEN_COUNT = 1024  # SentencePiece assigns ids in order of frequency


class Candidates(NamedTuple):
    """Each candidate is scored as `prefix_ids`, then its own `token_ids`, then any one of `stop_ids`."""

    token_ids: Sequence[Sequence[int]]
    prefix_ids: Sequence[int]
    stop_ids: Sequence[int]


class Trie:
    """A node for each prefix of a candidate. Node 0 is the decoder's start token.

    Attributes:
        size: The number of nodes.
        root: The last node of the common prefix.
        stop_count: The number of stop ids, which are the first entries of `shortlist`.
        leaves: `[candidates]`, each candidate's last node.
        depths: `[nodes]`.
        tokens: `[nodes]`, each node's last token.
        paths: `[nodes, depth]`, the nodes above each node, from node 0.
        children: Sparse `[nodes, nodes]`.
        ancestors: Sparse `[nodes, nodes]`, including the node itself.
        descendants: The transpose of `ancestors`.
        shortlist: The stop ids, the candidates' tokens, then common tokens, which have most of the other probability.
        columns: `[nodes]`, the index of each node's token in `shortlist`.
    """

    def __init__(self, candidates: Candidates, vocab_size: int, start_id: int) -> None:
        node_by_prefix: dict[tuple[int, ...], int] = {(): 0}
        self.leaves = np.zeros(len(candidates.token_ids), int)
        for index, token_ids in enumerate(candidates.token_ids):
            sequence = (*candidates.prefix_ids, *token_ids)
            for length in range(len(sequence) + 1):
                self.leaves[index] = node_by_prefix.setdefault(sequence[:length], len(node_by_prefix))
        self.size = len(node_by_prefix)
        self.root = len(candidates.prefix_ids)
        self.stop_count = len(candidates.stop_ids)
        self.depths = np.array([len(prefix) for prefix in node_by_prefix], np.int32)
        self.tokens = np.array([prefix[-1] if prefix else start_id for prefix in node_by_prefix], np.int32)
        self.paths = np.zeros((self.size, max(round_up_to_power_of_two(int(self.depths.max()) + 1), 8)), int)
        for prefix, node in node_by_prefix.items():
            self.paths[node, : len(prefix)] = [node_by_prefix[prefix[:length]] for length in range(len(prefix))]

        children = np.arange(1, self.size)
        self.children = self._build_adjacency(self.paths[children, self.depths[children] - 1], children)
        nodes, levels = np.nonzero(np.arange(self.paths.shape[1]) <= self.depths[:, None])
        ancestors = np.where(levels < self.depths[nodes], self.paths[nodes, levels], nodes)
        self.ancestors = self._build_adjacency(nodes, ancestors)
        self.descendants = self.ancestors.T.tocsr()

        required_tokens = dict.fromkeys([*candidates.stop_ids, *self.tokens.tolist()])
        column_by_token = {token: column for column, token in enumerate(required_tokens)}
        self.columns = np.array([column_by_token[token] for token in self.tokens.tolist()])
        shortlist_size = min(round_up_to_power_of_two(len(required_tokens) + COMMON_TOKEN_COUNT), vocab_size)
        shortlist = list(dict.fromkeys([*required_tokens, *range(shortlist_size)]))
        self.shortlist = np.array(shortlist[:shortlist_size], np.int32)

    def _build_adjacency(self, rows: np.ndarray, columns: np.ndarray) -> sparse.csr_array:
        return sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), (self.size, self.size))
