"""The batch of a call with one example. All usual lengths share its shape, so a new question compiles nothing."""

import dataclasses

import numpy as np

from t5peek.engine.batching import Batch, Batcher, Buckets, TokenizedExample, round_up_length
from t5peek.nn.layout import is_cpu_mesh
from t5peek.nn.network import PackedSequences

USUAL_INPUT_LENGTH = 64
_USUAL_TARGET_LENGTH = 16
_PRODUCT_SIZES = (4, 8, 16, 24, 32, 48)  # each adds a branch to every matrix product


def has_usual_length(example: TokenizedExample) -> bool:
    """Returns whether `build_single_batch` suits `example`."""
    return len(example.inputs) <= USUAL_INPUT_LENGTH


def build_single_batch(batcher: Batcher, example: TokenizedExample) -> Batch:
    """Returns the batch from `batcher` that has only `example`."""
    assignment = np.full((1, batcher.group_count, 1), -1)
    assignment[0, 0] = 0

    def build_batch(length: int) -> Batch:
        buckets = Buckets(lambda size: length if size <= length else max(round_up_length(size), USUAL_INPUT_LENGTH))
        return next(batcher.build_batches([example], assignment, buckets))

    def skip_padding(sequences: PackedSequences) -> PackedSequences:
        length = sequences.ids.shape[1]
        # An accelerator multiplies so few rows at no cost.
        if length > USUAL_INPUT_LENGTH or batcher.mesh.size > 1 or not is_cpu_mesh(batcher.mesh):
            return sequences
        sizes = tuple(size for size in _PRODUCT_SIZES if length / 8 <= size < length)
        return sequences._replace(layout=dataclasses.replace(sequences.layout, product_sizes=sizes))

    batch = build_batch(USUAL_INPUT_LENGTH)
    inputs = skip_padding(batch.inputs)
    if not example.target:
        return Batch(batch.indices, inputs)
    batch = build_batch(_USUAL_TARGET_LENGTH)
    assert batch.decoder_inputs is not None
    return Batch(batch.indices, inputs, skip_padding(batch.decoder_inputs), batch.targets)
