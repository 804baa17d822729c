"""Everything about a model except its weights."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from jax.sharding import Mesh

from t5peek.engine.batching import Batch, Batcher, TokenizedExample
from t5peek.engine.memory import MemoryPlanner
from t5peek.engine.single_example import build_single_batch, has_usual_length
from t5peek.nn.config import T5Config
from t5peek.nn.units import RetainedUnits
from t5peek.tokenization.prompts import TextCodec


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class ModelSpec:
    """What `Model` and `ModelPlan` share. Input checks take this, so they can run before the weights are read.

    Attributes:
        text: The tokenizer and the prompt.
        mesh: The devices.
        memory_planner: The architecture and dtype, and the batch sizes that fit.
        trained_on: TFDS datasets and splits that the model must not be evaluated on.
        generation_config: The source's `generation_config.json`, which is saved with the model. Only its ids apply.
    """

    text: TextCodec
    mesh: Mesh
    memory_planner: MemoryPlanner
    trained_on: Sequence[tuple[str, str]] = ()
    generation_config: bytes | None = None

    @property
    def config(self) -> T5Config:
        """The architecture of the unpruned model."""
        return self.memory_planner.config

    @property
    def dtype(self) -> str:
        """`float32` or `bfloat16`."""
        return self.memory_planner.dtype

    @property
    def retained_units(self) -> RetainedUnits:
        """The remaining heads and neurons of those sublayers of a compact model that have lost any."""
        return self.memory_planner.retained_units

    @property
    def batcher(self) -> Batcher:
        """Builds batches for this model."""
        device = self.memory_planner.device
        return Batcher(self.mesh, self.text.special_ids, device.short_length, has_coarse_shapes=device.fuses_layers)

    def iterate_batches(
        self, examples: Sequence[TokenizedExample], *, gradients: bool = False, decoding: bool = False
    ) -> Iterator[Batch]:
        """Yields `examples` in batches that fit the devices, with or without `gradients` and `decoding`."""
        if len(examples) == 1 and has_usual_length(examples[0]) and not gradients:
            return iter([build_single_batch(self.batcher, examples[0])])
        get_budget = functools.partial(self.memory_planner.choose_batch_tokens, gradients=gradients, decoding=decoding)
        return self.batcher.iterate_batches(examples, get_budget)
