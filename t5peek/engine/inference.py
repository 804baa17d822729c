"""The pass over examples that every study consists of."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from t5peek.common.progress import create_progress_bar
from t5peek.engine.batching import TokenizedExample
from t5peek.engine.decoding.scheduler import DecodingScheduler, StoppingCriterion
from t5peek.engine.model_spec import ModelSpec
from t5peek.engine.process import release_freed_memory
from t5peek.engine.sharding import gather_to_host
from t5peek.engine.teacher_forcing import run_batch
from t5peek.nn.hooks import Interventions
from t5peek.nn.network import T5

# Receives a batch's indices among the examples and, for each measurement hook, those examples' measurements.
BatchCallback = Callable[[Int[np.ndarray, " batch"], list[np.ndarray]], None]


class ModelOutputs(NamedTuple):
    """The result of `Model.run`, in the order of the examples.

    Attributes:
        answers: Padded token ids. There are no columns if nothing was decoded.
        log_probs: Of each target; 0 without targets.
    """

    answers: Int[np.ndarray, "examples max_answer_tokens"]
    log_probs: Float[np.ndarray, " examples"]


def run_examples(
    spec: ModelSpec,
    network: T5,
    examples: Sequence[TokenizedExample],
    *,
    interventions: Interventions,
    max_answer_tokens: int = 0,
    measurement_hooks: Interventions = (),
    on_batch: BatchCallback | None = None,
    should_stop: StoppingCriterion | None = None,
    description: str = "answering",
) -> ModelOutputs:
    """Encodes each example once for its target's probability, its measurements and its answer.

    Args:
        spec: The architecture and the devices.
        network: The weights.
        examples: Token ids, with or without targets.
        interventions: On the devices.
        max_answer_tokens: The longest answer. 0 decodes nothing.
        measurement_hooks: Applied last, in the teacher-forced pass only.
        on_batch: Receives their measurements.
        should_stop: Ends an answer before its end token.
        description: For the progress bar.

    Returns:
        The answers and the targets' log-probabilities.
    """
    examples = list(examples)
    if len(examples) > 1:  # one question needs little memory, and should be fast
        release_freed_memory()
    log_probs = np.zeros(len(examples), np.float32)
    device = spec.memory_planner.device
    batches = spec.iterate_batches(examples, gradients=bool(measurement_hooks), decoding=max_answer_tokens > 0)

    with create_progress_bar(description, len(examples)) as progress:
        scheduler = DecodingScheduler(
            spec,
            network,
            examples,
            max_tokens=max_answer_tokens,
            interventions=interventions,
            should_stop=should_stop,
            on_finished=progress.update,
        )
        for batch in batches:
            output = run_batch(network, batch, interventions, measurement_hooks, device)
            is_filled = batch.indices >= 0
            if output.scores is not None:
                log_probs[batch.indices[is_filled]] = np.asarray(output.scores.log_probs)[is_filled]
            if on_batch is not None:
                measurements = gather_to_host(output.measurements, spec.mesh)
                on_batch(batch.indices[is_filled], [values[is_filled] for values in measurements])
                del measurements
            if max_answer_tokens:
                scheduler.add_batch(batch, output)
            else:
                progress.update(int(is_filled.sum()))
            del output  # otherwise two batches' keys and values would be in memory at once
        return ModelOutputs(scheduler.finish(), log_probs)
