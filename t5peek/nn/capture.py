"""Reads activations, by site. Probes, patching, refits and the cache all get them from `capture_activations`."""

import dataclasses
from collections.abc import Callable, Iterable

from jaxtyping import Array

from t5peek.nn.config import T5Config
from t5peek.nn.hooks import Hook, HookContext, HookSchedule, Interventions, Site


class CaptureActivation(Hook):
    """Outputs the activation: packed, or else padded with zeros."""

    packed: bool = dataclasses.field(default=False, metadata={"static": True})

    def read(self, value: Array, context: HookContext) -> Array:
        return value if self.packed else context.layout.unpack_masked(value)


def capture_activations[T](
    run: Callable[[HookSchedule], T],
    config: T5Config,
    sites: Iterable[Site],
    interventions: Interventions = (),
    *,
    packed: bool = False,
) -> tuple[T, dict[Site, Array]]:
    """Runs the network, or a part of it, and keeps the activations at some sites.

    Args:
        run: Runs the network under a schedule, as `functools.partial(run_forward, network, batch)` does.
        config: The architecture.
        sites: What to capture, after `interventions`.
        interventions: The hooks that edit activations.
        packed: Whether to return `[groups, tokens, ...]` in place of `[groups, examples, length, ...]`.

    Returns:
        The result of `run`, and the activations on the devices, by site.
    """
    captures = dict.fromkeys(sites, CaptureActivation(packed))
    schedule = HookSchedule(config, [*interventions, *captures.items()])
    result = run(schedule)
    return result, {site: schedule.outputs[site][-1] for site in captures}
