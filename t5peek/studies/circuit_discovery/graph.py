"""The nodes and edges of a T5's computational graph.

A node writes to the residual stream of its stack. An edge carries its output to one input of a later node. Values for
all edges, such as scores or a circuit's mask, are one flat array, in which each `EdgeBlock` is a contiguous slice.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Int, Shaped

from t5peek.nn.config import STACKS, Stack, T5Config
from t5peek.nn.sublayers import BLOCK_SUBLAYERS, CROSS_ATTENTION, HEADS, SublayerId
from t5peek.nn.units import RetainedUnits, get_unit_indices

LOGITS = "logits"
INPUT_NAMES = ("", *HEADS.input_matrices)  # a feed-forward sublayer and the logits have one input, without a name


class Node(NamedTuple):
    """An embedding, a head, a feed-forward sublayer or the logits.

    Attributes:
        stack: The stack that it is in.
        sublayer: As in `Site`, or `logits`.
        layer: None for an embedding and the logits.
        head: Its index in the unpruned model. None unless it is a head.
    """

    stack: Stack
    sublayer: str
    layer: int | None = None
    head: int | None = None

    @property
    def name(self) -> str:
        """As in result tables, such as `cross.9.3` or `decoder_ff.10`."""
        return ".".join(str(part) for part in (self.sublayer, self.layer, self.head) if part is not None)


class EdgeBlock(NamedTuple):
    """All edges from the first nodes of one stack to some inputs of one sublayer's nodes.

    Attributes:
        start: The index of its first edge.
        inputs: Items of `INPUT_NAMES`.
        destinations: Indices into `Graph.nodes`.
        stack: The stack of the sources.
        sources: Indices into `Graph.nodes`, from the embedding of `stack`.
    """

    start: int
    inputs: tuple[str, ...]
    destinations: range
    stack: Stack
    sources: range

    @property
    def shape(self) -> tuple[int, int, int]:
        """`(inputs, destinations, sources)`."""
        return len(self.inputs), len(self.destinations), len(self.sources)

    def get_view(self, values: Shaped[np.ndarray, " edges"]) -> Shaped[np.ndarray, "inputs destinations sources"]:
        """Returns a writable view of this block's entries of `values`."""
        return values[self.start : self.start + math.prod(self.shape)].reshape(self.shape)


class GraphSublayer(NamedTuple):
    """A sublayer that has at least one unit, and its incoming edges.

    Attributes:
        id: The sublayer and its layer.
        stream_edges: From the earlier nodes of its own stack.
        encoder_edges: From every encoder node to the keys and values of cross-attention. None for other sublayers.
    """

    id: SublayerId
    stream_edges: EdgeBlock
    encoder_edges: EdgeBlock | None

    @property
    def is_attention(self) -> bool:
        """Whether its nodes are heads."""
        return self.id.sublayer.unit_kind is HEADS

    @property
    def blocks(self) -> list[EdgeBlock]:
        """`stream_edges`, and `encoder_edges` if it has those."""
        return [self.stream_edges] if self.encoder_edges is None else [self.stream_edges, self.encoder_edges]

    @property
    def first_source_index(self) -> int:
        """The index of its first node among the nodes of its stack."""
        return len(self.stream_edges.sources)


class Edges(NamedTuple):
    """Each edge's source and destination, as indices into `Graph.nodes`, and its index into `INPUT_NAMES`."""

    sources: Int[np.ndarray, " edges"]
    destinations: Int[np.ndarray, " edges"]
    inputs: Int[np.ndarray, " edges"]


class Graph:
    """The graph of a model with `config`. Heads and sublayers that `retained_units` lacks are not in it.

    Attributes:
        nodes: In the order of the forward pass, with the logits last.
        sublayers: By stack, in the same order.
        logit_edges: The edges into the logits.
        edge_count: The number of edges.
    """

    def __init__(self, config: T5Config, retained_units: RetainedUnits) -> None:
        self.nodes: list[Node] = []
        self.sublayers: dict[Stack, list[GraphSublayer]] = {stack: [] for stack in STACKS}
        self.edge_count = 0
        self._blocks: list[EdgeBlock] = []
        self._stack_nodes: dict[Stack, range] = {}
        for stack in STACKS:
            self._stack_nodes[stack] = range(len(self.nodes), len(self.nodes) + 1)
            self.nodes.append(Node(stack, f"{stack}_embedding"))
            for layer in range(config.get_layer_count(stack)):
                for sublayer in BLOCK_SUBLAYERS[stack]:
                    sublayer_id = SublayerId(sublayer, layer)
                    if units := get_unit_indices(config, retained_units, sublayer_id).tolist():
                        self._add_sublayer(sublayer_id, units)
        self.logit_edges = self._add_block(("",), self._add_nodes([Node("decoder", LOGITS)]), "decoder")

    @functools.cached_property
    def edges(self) -> Edges:
        """The two ends of every edge."""
        edges = Edges(*(np.zeros(self.edge_count, dtype) for dtype in (np.int32, np.int32, np.int8)))
        for block in self._blocks:
            input_indices = [INPUT_NAMES.index(name) for name in block.inputs]
            block.get_view(edges.sources)[:] = block.sources
            block.get_view(edges.destinations)[:] = np.reshape(block.destinations, (-1, 1))
            block.get_view(edges.inputs)[:] = np.reshape(input_indices, (-1, 1, 1))
        return edges

    def count_sources(self, stack: Stack) -> int:
        """Returns the number of nodes that write to the residual stream of `stack`."""
        return len(self._stack_nodes[stack])

    def count_inputs(self, stack: Stack) -> int:
        """Returns the number of node inputs that read the residual stream of `stack`."""
        return sum(len(block.inputs) * len(block.destinations) for block in self._blocks if block.stack == stack)

    def _add_sublayer(self, sublayer_id: SublayerId, units: list[int]) -> None:
        sublayer, layer = sublayer_id
        stack = sublayer.stack
        is_attention = sublayer.unit_kind is HEADS
        nodes = self._add_nodes(
            [Node(stack, sublayer.name, layer, head) for head in (units if is_attention else [None])]
        )
        if sublayer is CROSS_ATTENTION:
            stream_edges = self._add_block(("q",), nodes, stack)
            encoder_edges = self._add_block(("k", "v"), nodes, "encoder")
        else:
            stream_edges = self._add_block(HEADS.input_matrices if is_attention else ("",), nodes, stack)
            encoder_edges = None
        self.sublayers[stack].append(GraphSublayer(sublayer_id, stream_edges, encoder_edges))
        self._stack_nodes[stack] = range(self._stack_nodes[stack].start, nodes.stop)

    def _add_nodes(self, nodes: list[Node]) -> range:
        self.nodes += nodes
        return range(len(self.nodes) - len(nodes), len(self.nodes))

    def _add_block(self, inputs: tuple[str, ...], destinations: range, stack: Stack) -> EdgeBlock:
        block = EdgeBlock(self.edge_count, inputs, destinations, stack, self._stack_nodes[stack])
        self._blocks.append(block)
        self.edge_count += math.prod(block.shape)
        return block
