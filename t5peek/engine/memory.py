"""Estimates how much work fits a device. Estimates err high; tools/memory.py checks them against the compiler."""

import dataclasses
import functools
import math
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.experimental import multihost_utils

from t5peek.common.arguments import spell_setting
from t5peek.common.errors import UserError
from t5peek.engine.sharding import get_sharded_axes, get_stored_units, list_model_parallel_sizes
from t5peek.nn.config import T5Config
from t5peek.nn.parameters import get_parameter_axes, get_parameter_shapes
from t5peek.nn.units import NO_PRUNED_UNITS, RetainedUnits

MAX_PADDING_RATIO = 2  # padded tokens of a batch, over its budget of packed tokens
_CONTAINER_LIMITS = [Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")]
_USABLE_FRACTION = 0.9  # the rest is for compiled programs and fragmentation
_TYPICAL_LENGTH = 64  # a model fits if it can score a question and answer of this many tokens together


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeviceProfile:
    """One device's memory, and the sizes past which it gets no faster.

    Attributes:
        memory: In bytes.
        batch_tokens: Packed tokens in a batch.
        decode_rows: Answers that are decoded at once.
        cache_bytes: Of their keys and values.
        short_length: Inputs of up to this many tokens share one batch shape.
        fuses_layers: Whether a batch's pass, and the decoding loop, are each one program. Otherwise each block is a
            program, which compiles faster and needs a call from Python for every layer and token.
        max_chunk_elements: Entries of per-example weight gradients that exist at once.
    """

    memory: int
    batch_tokens: int
    decode_rows: int
    cache_bytes: int
    short_length: int
    fuses_layers: bool
    max_chunk_elements: int

    @classmethod
    def for_cpu(cls, memory: int) -> "DeviceProfile":
        """Returns the profile of a CPU with `memory` bytes. Larger arrays would not fit the processor's caches."""
        return cls(
            memory=memory,
            batch_tokens=1280,
            decode_rows=128,
            cache_bytes=5 * 2**28,
            short_length=16,
            fuses_layers=False,
            max_chunk_elements=2**20,
        )

    @classmethod
    def for_accelerator(cls, memory: int) -> "DeviceProfile":
        """Returns the profile of a GPU or TPU with `memory` bytes."""
        return cls(
            memory=memory,
            batch_tokens=32768,
            decode_rows=4096,
            cache_bytes=memory,
            short_length=64,
            fuses_layers=True,
            max_chunk_elements=2**27,
        )

    @classmethod
    def detect(cls) -> "DeviceProfile":
        """Returns the profile of this process's devices. With several hosts, this is a collective."""
        device = jax.local_devices()[0]
        is_cpu = device.platform == "cpu"
        memory = _get_host_memory() // jax.local_device_count() if is_cpu else device.memory_stats()["bytes_limit"]
        if jax.process_count() > 1:  # hosts must agree on every size; counted in MiB, which fits an int32
            memory = int(multihost_utils.process_allgather(np.int32(memory >> 20)).min()) << 20
        return cls.for_cpu(memory) if is_cpu else cls.for_accelerator(memory)


def _get_host_memory() -> int:
    limits = [path.read_text().strip() for path in _CONTAINER_LIMITS if path.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in limits if limit.isdigit())])


@dataclasses.dataclass(frozen=True)
class MemoryPlanner:
    """Bytes and sizes for one device, and so for one group of a batch.

    In the methods, `length` is the input and target tokens of the longest example, and `gradients` says whether
    there is a backward pass.

    Attributes:
        config: The architecture.
        dtype: Of the weights.
        model_parallel: The size of the mesh's `model` axis.
        device: The device's memory and preferred sizes.
        retained_units: Of a compact model.
        weight_copies: The memory for weights, as a multiple of one copy in `dtype`.
    """

    config: T5Config
    dtype: str
    model_parallel: int
    device: DeviceProfile
    retained_units: RetainedUnits = dataclasses.field(default_factory=dict, compare=False)
    weight_copies: float = 1

    @functools.cached_property
    def weight_bytes(self) -> int:
        """The memory for all copies of this device's shard of the weights."""
        sharded_axes = get_sharded_axes(self.config, self.model_parallel)
        stored_units = get_stored_units(self.config, self.retained_units, self.model_parallel)
        shapes = get_parameter_shapes(self.config, stored_units)
        element_count = sum(
            math.prod(shapes[name]) // (self.model_parallel if sharded_axes.intersection(axes) else 1)
            for name, axes in get_parameter_axes(self.config).items()
        )
        return int(element_count * jnp.dtype(self.dtype).itemsize * self.weight_copies)

    @property
    def free_bytes(self) -> int:
        """The memory for batches and caches."""
        return int(self.device.memory * _USABLE_FRACTION) - self._reserved_bytes

    @property
    def cached_token_bytes(self) -> int:
        """The memory for one token's keys and values in every decoder layer."""
        width = self.config.num_heads * self.config.d_kv // self.model_parallel
        return self.config.decoder_layers * 2 * width * jnp.dtype(self.dtype).itemsize

    @property
    def _reserved_bytes(self) -> int:
        return self.weight_bytes + 8 * self.device.max_chunk_elements

    def estimate_token_bytes(self, length: int, *, gradients: bool) -> int:
        """Returns the working memory for each token of a batch."""
        config = self.config
        heads = config.num_heads // self.model_parallel
        attention = (3 + MAX_PADDING_RATIO) * heads * config.d_kv + MAX_PADDING_RATIO * heads * length
        attention += 2 * config.d_model
        feed_forward = (2 if config.gated else 1) * config.d_ff // self.model_parallel + config.d_model
        logits = config.vocab_size
        if "vocab" in get_sharded_axes(config, self.model_parallel):
            logits //= self.model_parallel
        total = 4 * 3 * (2 * attention + feed_forward + logits) + MAX_PADDING_RATIO * self.cached_token_bytes
        if gradients:  # the backward pass stores every layer's products, and a token is in only one stack
            encoder = config.encoder_layers * (attention + feed_forward)
            decoder = config.decoder_layers * (2 * attention + feed_forward)
            total += 4 * max(encoder, decoder) + MAX_PADDING_RATIO * self.cached_token_bytes
        return total

    def count_fitting_tokens(self, length: int, *, gradients: bool) -> int:
        """Returns the most tokens in a batch. Batches get two thirds of the free memory, and decoding the rest."""
        return self.free_bytes * 2 // 3 // self.estimate_token_bytes(length, gradients=gradients)

    def choose_batch_tokens(self, length: int, *, gradients: bool = False, decoding: bool = False) -> int:
        """Returns the fastest number of tokens in a batch, where `decoding` says whether answers are decoded too."""
        # Next to a pool of decoding rows, a larger batch costs memory and gains no speed.
        preferred = self.device.batch_tokens * 5 // 8 if decoding else self.device.batch_tokens
        return min(preferred, self.count_fitting_tokens(length, gradients=gradients))

    def choose_decode_rows(self, length: int, *, gradients: bool = False) -> int:
        """Returns the most answers to decode at once."""
        cache_bytes = min(self.device.cache_bytes, self.free_bytes // 4)  # under a third, because resizing copies
        row_count = max(1, min(self.device.decode_rows, cache_bytes // (length * self.cached_token_bytes)))
        # Leaves memory for the backward pass, which takes most of the time anyway.
        return math.ceil(row_count * 3 / 4) if gradients else row_count

    def reserve_training_memory(self) -> "MemoryPlanner":
        """Returns a planner with memory for float32 weights, a batch's gradient and the sum over batches."""
        copies = 3 if self.dtype == "float32" else 3 * 4 / jnp.dtype(self.dtype).itemsize + 1
        return dataclasses.replace(self, weight_copies=copies)

    def estimate_required_bytes(self, length: int, *, gradients: bool) -> int:
        """Returns the least device memory that runs one example."""
        working_bytes = length * self.estimate_token_bytes(length, gradients=gradients) * 3 // 2
        return math.ceil((self._reserved_bytes + working_bytes) / _USABLE_FRACTION)

    def fits_in_memory(self, length: int = _TYPICAL_LENGTH, *, gradients: bool = True) -> bool:
        """Returns whether one example fits the device."""
        return self.estimate_required_bytes(length, gradients=gradients) <= self.device.memory

    def check_tokens_fit(self, token_count: int, length: int, remedy: str) -> None:
        """Raises `UserError` with `remedy` unless a single backward pass over `token_count` tokens fits the device."""
        fitting_count = self.count_fitting_tokens(length, gradients=True)
        if token_count > fitting_count:
            raise UserError(
                f"This needs {token_count:,} tokens in one pass, and {fitting_count:,} fit a device here. {remedy}"
            )

    def check_fits_in_memory(self, length: int = _TYPICAL_LENGTH, *, gradients: bool = True) -> None:
        """Raises `UserError` unless one example fits the device. The message names settings that would fit."""
        if self.fits_in_memory(length, gradients=gradients):
            return
        model_parallel = spell_setting("model_parallel")
        remedies = []
        for dtype in dict.fromkeys([self.dtype, "bfloat16"]):
            for size in list_model_parallel_sizes(self.config, self.config.num_heads):
                planner = dataclasses.replace(self, dtype=dtype, model_parallel=size)
                if planner.fits_in_memory(length, gradients=gradients):
                    settings = f"{spell_setting('dtype')}={dtype} with {model_parallel}={size}"
                    remedies.append(f"{settings} (on {size} or more such devices)")
                    break
        required_bytes = self.estimate_required_bytes(length, gradients=gradients)
        raise UserError(
            f"In {self.dtype} with {model_parallel}={self.model_parallel}, this model and an example of {length} "
            f"tokens need {required_bytes / 1e9:.3g} GB a device, and a device here has {self.device.memory / 1e9:.3g} "
            f"GB. What would fit: {'; or '.join(remedies) or 'a smaller model, or devices with more memory'}."
        )


def plan_memory(
    config: T5Config,
    dtype: str,
    model_parallel: int | None,
    device: DeviceProfile,
    retained_units: RetainedUnits = NO_PRUNED_UNITS,
    *,
    training: bool = False,
) -> MemoryPlanner:
    """Creates a `MemoryPlanner` from the arguments that are named like its attributes.

    Args:
        model_parallel: None chooses the smallest size that fits.
        training: Whether the model must also fit for training.

    Raises:
        UserError: `model_parallel` is invalid, or the model does not fit.
    """
    sizes = list_model_parallel_sizes(config, jax.device_count())
    if model_parallel is not None and (type(model_parallel) is not int or model_parallel not in sizes):
        raise UserError(
            f"{spell_setting('model_parallel')}={model_parallel!r} must divide the {jax.device_count()} device(s), the "
            f"{config.num_heads} heads and the {config.d_ff} feed-forward neurons. Use one of {sizes}."
        )
    for size in [model_parallel] if model_parallel else sizes:
        planner = MemoryPlanner(config, dtype, size, device, retained_units)
        peak_planner = planner.reserve_training_memory() if training else planner
        if peak_planner.fits_in_memory():
            break
    peak_planner.check_fits_in_memory()
    return planner
