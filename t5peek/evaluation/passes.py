"""One pass of a model over examples, in steps that a run can store: answers, log-probabilities and measurements."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float, Int

from t5peek.common.errors import UserError
from t5peek.common.step_cache import Arrays, StepCache
from t5peek.engine.batching import TokenizedExample
from t5peek.engine.decoding.scheduler import StoppingCriterion
from t5peek.engine.inference import ModelOutputs
from t5peek.engine.model import Model
from t5peek.methods.measurement import Measurement
from t5peek.nn.config import T5Config
from t5peek.nn.hooks import Interventions, Site
from t5peek.nn.masks import Mask
from t5peek.nn.sublayers import list_sublayers

EXAMPLES_PER_STEP = 8192  # the most work that a killed run loses
_BY_EXAMPLE_KEY = "{} by example"  # in stored steps


@dataclasses.dataclass(frozen=True)
class PassResult:
    """The result of `run_cached_pass`. The dictionaries are keyed like its `measurements`.

    Attributes:
        outputs: The answers and the targets' log-probabilities.
        sums: `[groups, layers, units, ...]`, summed over each group's examples.
        by_example: `[examples, layers, ...]`, summed over units.
    """

    outputs: ModelOutputs
    sums: dict[str, Float[np.ndarray, "groups layers units *rest"]]
    by_example: dict[str, Float[np.ndarray, "examples layers *rest"]]

    @property
    def means(self) -> dict[str, Float[np.ndarray, "layers units *rest"]]:
        """Each measurement's mean over all examples."""
        return {name: sums.sum(axis=0) / len(self.outputs.log_probs) for name, sums in self.sums.items()}

    @property
    def scores(self) -> dict[str, Float[np.ndarray, " units"]]:
        """`means` as unit vectors."""
        return {name: means.ravel() for name, means in self.means.items()}


def run_cached_pass(
    model: Model,
    examples: Sequence[TokenizedExample],
    *,
    name: str,
    step_cache: StepCache,
    mask: Mask | None = None,
    interventions: Interventions = (),
    measurements: Mapping[str, Measurement] = {},
    groups: Int[np.ndarray, " examples"] | None = None,
    max_answer_tokens: int = 0,
    should_stop: StoppingCriterion | None = None,
) -> PassResult:
    """Runs `Model.run` in stored steps. All measurements and the decoding share one forward and backward pass.

    Args:
        model: The model.
        examples: With or without targets.
        name: The start of the steps' names.
        step_cache: Stores the steps.
        mask: As in `Model.run`, like `interventions`, `max_answer_tokens` and `should_stop`.
        measurements: By the key under which each is stored.
        groups: `[examples]`, the group that each example is summed in. By default there is one.

    Returns:
        The outputs and the reduced measurements.
    """
    activities = {"scoring": measurements, "answering": max_answer_tokens}
    phase = " and ".join(activity for activity, is_done in activities.items() if is_done) or "choosing targets"
    example_groups = np.zeros(len(examples), int) if groups is None else groups
    group_count = example_groups.max() + 1

    def compute_step(start: int) -> Arrays:
        members = slice(start, start + EXAMPLES_PER_STEP)
        reducer = _MeasurementReducer(model.config, measurements, example_groups[members], group_count)
        outputs = model.run(
            examples[members],
            mask=mask,
            interventions=interventions,
            max_answer_tokens=max_answer_tokens,
            measurement_hooks=reducer.hooks,
            on_batch=reducer.add_batch,
            should_stop=should_stop and (lambda index, token_ids: should_stop(start + index, token_ids)),
            description=f"{name}: {phase}",
        )
        for key, values in {"log-probabilities": outputs.log_probs, **reducer.arrays}.items():
            if not np.isfinite(values).all():
                raise UserError(f"Some values are not finite ({key}, in {name}). Check the weights and the mask.")
        return {"answers": outputs.answers, "log_probs": outputs.log_probs, **reducer.arrays}

    steps = [
        step_cache.get_or_compute(f"{name}-{start}", functools.partial(compute_step, start), phase=phase)
        for start in range(0, len(examples), EXAMPLES_PER_STEP)
    ]

    def concatenate_steps(key: str) -> np.ndarray:
        return np.concatenate([step[key] for step in steps])

    return PassResult(
        ModelOutputs(concatenate_steps("answers"), concatenate_steps("log_probs")),
        sums={key: np.sum([step[key] for step in steps], axis=0) for key in measurements},
        by_example={key: concatenate_steps(_BY_EXAMPLE_KEY.format(key)) for key in measurements},
    )


def list_measurement_hooks(config: T5Config, measurement: Measurement) -> list[Interventions]:
    """Returns the hooks of `measurement` in each of its layers under `config`."""
    return [
        [
            (Site.in_sublayer(sublayer_id, site), measurement.hooks_by_layer.get(sublayer_id, hook))
            for site, hook in measurement.hooks.items()
            if config.gated or site != "wi_linear"
        ]
        for sublayer_id in list_sublayers(config, measurement.sublayers)
    ]


class _MeasurementReducer:
    """Sums the hook outputs of each batch into `arrays`, by group and by example."""

    def __init__(
        self, config: T5Config, measurements: Mapping[str, Measurement], groups: np.ndarray, group_count: int
    ) -> None:
        self._measurements = measurements
        self._groups = groups
        self._group_count = group_count
        self._layers = {key: list_measurement_hooks(config, value) for key, value in measurements.items()}
        self.hooks = [hook for layers in self._layers.values() for layer_hooks in layers for hook in layer_hooks]
        self.arrays: Arrays = {}

    def add_batch(self, indices: np.ndarray, hook_outputs: list[np.ndarray]) -> None:
        remaining_outputs = iter(hook_outputs)
        membership = np.eye(self._group_count)[self._groups[indices]]
        for key, layers in self._layers.items():
            example_key = _BY_EXAMPLE_KEY.format(key)
            for layer, layer_hooks in enumerate(layers):
                values = self._measurements[key].combine(
                    np.array([next(remaining_outputs) for _ in layer_hooks], float)
                )
                if key not in self.arrays:
                    self.arrays[key] = np.zeros((self._group_count, len(layers), *values.shape[1:]))
                    self.arrays[example_key] = np.zeros((len(self._groups), len(layers), *values.shape[2:]), np.float32)
                self.arrays[key][:, layer] += np.einsum("eg,e...->g...", membership, values)
                self.arrays[example_key][indices, layer] = values.sum(axis=1)
