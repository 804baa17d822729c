"""The teacher-forced pass behind `run_with_cache`, `run_with_hooks` and `predict_top_k`."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import psutil
from jaxtyping import Array, Float

from t5peek.common.errors import UserError
from t5peek.engine.batching import Batch, TokenizedExample, get_lengths
from t5peek.engine.exploration.hook_functions import FunctionHook, HookFunction
from t5peek.engine.exploration.unpacking import PackedActivation, Unpacker
from t5peek.engine.model_spec import ModelSpec
from t5peek.engine.sharding import gather_to_host
from t5peek.engine.teacher_forcing import run_forward
from t5peek.nn.capture import capture_activations
from t5peek.nn.compilation import jit_program
from t5peek.nn.hooks import Interventions, Site
from t5peek.nn.layers import ResidualStream
from t5peek.nn.layout import Layout, is_cpu_mesh
from t5peek.nn.network import T5, Unembedding

_FLOAT_BYTES = 4
_USABLE_FRACTION = 0.8  # of the host's available memory; the rest is for the batches


class Recording(NamedTuple):
    """Activations on the host, still packed.

    Attributes:
        unpacker: For the recorded examples.
        batches: By site, the activation of each batch.
    """

    unpacker: Unpacker
    batches: dict[Site, list[PackedActivation]]


def get_available_bytes(spec: ModelSpec) -> int:
    """Returns the host memory that the results of the model `spec` may take."""
    available = psutil.virtual_memory().available
    if is_cpu_mesh(spec.mesh):  # the planner knows a container's limit
        available = min(available, spec.memory_planner.free_bytes * len(spec.mesh.local_devices))
    return int(_USABLE_FRACTION * available)


def count_bytes(unpacker: Unpacker, sites: Sequence[Site]) -> int:
    """Returns the size of the activations at `sites`, as `unpacker` returns them."""
    return _FLOAT_BYTES * sum(math.prod(unpacker.get_shape(site)) for site in sites)


def check_recording_fits(spec: ModelSpec, examples: Sequence[TokenizedExample], sites: Sequence[Site]) -> None:
    """Raises `UserError` unless the host has memory for the logits of `examples` and their activations at `sites`."""
    unpacker = Unpacker(spec, examples)
    logit_bytes = _FLOAT_BYTES * len(examples) * max(unpacker.lengths["decoder"]) * spec.config.vocab_size
    available_bytes = get_available_bytes(spec)
    required_bytes = logit_bytes + count_bytes(unpacker, sites)
    if required_bytes <= available_bytes:
        return
    sizes = f"{required_bytes / 1e9:.3g} GB, and {available_bytes / 1e9:.3g} GB is available"
    if not sites:
        raise UserError(f"The logits of {len(examples):,} questions need {sizes}. Give fewer questions at a time.")
    raise UserError(
        f"The logits and {len(sites):,} activations of {len(examples):,} questions need at least {sizes}. Select "
        "fewer activations with names_filter, or give fewer questions at a time."
    )


def record_activations(
    spec: ModelSpec,
    network: T5,
    examples: Sequence[TokenizedExample],
    interventions: Interventions,
    sites: Sequence[Site] = (),
    functions: Sequence[tuple[Site, HookFunction]] = (),
) -> tuple[Float[np.ndarray, "batch position vocab"], Recording]:
    """Runs examples teacher-forced, and copies their logits and activations to the host.

    Args:
        spec: The architecture and the devices.
        network: The weights.
        examples: With targets.
        interventions: On the devices.
        sites: The activations to keep.
        functions: Applied after `interventions`. Each is called once, on all examples.

    Returns:
        The logits, with zeros at padding, and the activations.
    """
    unpacker = Unpacker(spec, examples)
    logits = np.zeros((len(examples), max(unpacker.lengths["decoder"]), spec.config.vocab_size), np.float32)
    recording = Recording(unpacker, {site: [] for site in sites})
    for batch in _iterate_batches(spec, examples, sites, is_single_batch=bool(functions)):
        function_hooks = [(site, FunctionHook(batch.indices, function, site, unpacker)) for site, function in functions]
        run = functools.partial(run_forward, network, batch)
        hooks = [*interventions, *function_hooks]
        forward, activations = capture_activations(run, spec.config, sites, hooks, packed=True)
        batch_logits = _compute_logits(network.unembedding, forward.states, batch.decoder_layout)
        batch_logits, *values = _read_arrays(spec, [batch_logits, *activations.values()])
        unpacker.unpack_tokens("decoder", PackedActivation(batch.indices, batch_logits), logits)
        for site, site_values in zip(activations, values, strict=True):
            recording.batches[site].append(PackedActivation(batch.indices, site_values))
        del forward, activations  # otherwise two batches would be on the devices at once
    return logits, recording


def _read_arrays(spec: ModelSpec, arrays: list[Array]) -> list[np.ndarray]:
    if spec.mesh.size == 1 and is_cpu_mesh(spec.mesh):
        return [np.asarray(array) for array in arrays]  # views of the same memory
    return [gather_to_host(array, spec.mesh) for array in arrays]  # one at a time, since each device gets a full copy


def _iterate_batches(
    spec: ModelSpec, examples: Sequence[TokenizedExample], sites: Sequence[Site], *, is_single_batch: bool
) -> Iterator[Batch]:
    planner = spec.memory_planner
    lengths = get_lengths(examples)
    length = int(lengths.max(axis=0).sum())
    planner.check_fits_in_memory(length, gradients=False)
    if len(examples) == 1:
        return spec.iterate_batches(examples)
    if is_single_batch:
        fitting_count = planner.count_fitting_tokens(length, gradients=False) * spec.batcher.group_count
        if len(examples) * length > fitting_count:
            raise UserError(
                f"A hook function sees all {len(examples):,} questions at once, and at most "
                f"{fitting_count // length:,} of this length fit the devices. Give fewer questions at a time."
            )
        return spec.batcher.iterate_batches(examples, lambda _: 2 * fitting_count)

    # A batch's activations stay on the devices until its pass ends.
    longest = TokenizedExample(*(range(size) for size in lengths.max(axis=0)))
    token_bytes = math.ceil(count_bytes(Unpacker(spec, [longest]), sites) / length)

    def get_token_budget(batch_length: int) -> int:
        return max(1, min(planner.choose_batch_tokens(batch_length), planner.free_bytes // 4 // max(token_bytes, 1)))

    return spec.batcher.iterate_batches(examples, get_token_budget)


@jit_program
def _compute_logits(
    unembedding: Unembedding, states: ResidualStream, layout: Layout
) -> Float[Array, "groups tokens vocab"]:
    return unembedding(states, layout)
