"""Computes the two stored steps of one fact: its maps and lenses, and its peaks."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from t5peek.common.arguments import spell_setting
from t5peek.common.errors import UserError
from t5peek.common.step_cache import Arrays
from t5peek.engine.batching import round_up_to_power_of_two
from t5peek.methods.activation_patching import STATES, Patcher, PatchingEffects
from t5peek.nn.config import STACKS
from t5peek.studies.causal_tracing.peaks import measure_peaks, select_candidates

_MAX_PRECISE_FACTS = 3
_MAX_ROUND_TOKENS = 1024  # bounds the memory of the backward pass over one round of draws


class DrawPlan(NamedTuple):
    """The number of noise draws for one fact.

    Attributes:
        exact_map: For the map of exact restorations, which takes the first draws of the first round.
        per_round: For the first-order map, and for each round of `measure_peaks`.
        max_peak: For all rounds together.
        candidate_count: The number of candidates for each of `PEAK_STATES`, from each map.
    """

    exact_map: int
    per_round: int
    max_peak: int
    candidate_count: int


def plan_draws(noise_seeds: int | None, fact_count: int, token_count: int) -> DrawPlan:
    """Gives a few facts many draws each. Many facts get fewer, because their mean averages the noise out.

    Args:
        noise_seeds: The user's number of draws, or None.
        fact_count: The number of facts to trace.
        token_count: The length of this fact's input and target together.

    Returns:
        The plan for this fact.
    """
    if noise_seeds is not None:
        return DrawPlan(noise_seeds, noise_seeds, noise_seeds, candidate_count=8)
    fitting_draws = max(_MAX_ROUND_TOKENS // round_up_to_power_of_two(token_count), 3)
    if fact_count <= _MAX_PRECISE_FACTS:
        return DrawPlan(min(8, fitting_draws), min(32, fitting_draws), 8 * min(32, fitting_draws), candidate_count=8)
    return DrawPlan(3, min(8, fitting_draws), min(8, fitting_draws), candidate_count=4)


def is_affected(maps: Arrays) -> bool:
    """Returns whether noise halves the answer's mean probability in `maps`, from `FactTracer.compute_maps`."""
    return bool(np.exp(maps["corrupted"].astype(float) - maps["clean"]).mean() < 0.5)


def get_effects(maps: Arrays, method: str) -> PatchingEffects:
    """Returns the effects that `method` gave in `maps`, from `FactTracer.compute_maps`."""
    return {state: maps[f"{method} {state.stack} {state.name}"] for state in STATES.values()}


@dataclasses.dataclass
class FactTracer:
    """Computes one fact's steps, which share their first round of draws.

    Attributes:
        create_patcher: Takes the keywords `draw_count` and `first_draw` of `Patcher`.
        methods: As in `TraceSettings`.
        plan: The numbers of draws.
    """

    create_patcher: Callable[..., Patcher]
    methods: Sequence[str]
    plan: DrawPlan

    def compute_maps(self, lens_length: int) -> Arrays:
        """Runs the lenses and, if noise affects the answer, restores every state.

        Args:
            lens_length: The longest answer that the encoder's lens decodes.

        Returns:
            The answer's `clean` and `corrupted` log-probabilities, `STACK lens log_probs`, `STACK lens tokens`, and
            the gains `METHOD STACK STATE`, `[layers, draws, indices]`.
        """
        patcher = self._first_patcher
        maps = {"clean": np.array(patcher.clean_log_prob), "corrupted": patcher.corrupted_log_probs}
        for stack in STACKS:
            lens = patcher.apply_lens(stack, lens_length)
            maps |= {f"{stack} lens log_probs": lens.log_probs, f"{stack} lens tokens": lens.tokens}
        for method in self.methods if is_affected(maps) else ():
            if method == "exact":
                effects = patcher.compute_exact_effects(self.plan.exact_map)
            else:
                effects = self._estimated_effects
            maps |= {f"{method} {state.stack} {state.name}": gains for state, gains in effects.items()}
        if not all(np.isfinite(values).all() for values in maps.values()):
            remedy = f"Check the weights, or lower {spell_setting('noise_scale')}."
            raise UserError(f"Some values of a trace are not finite. {remedy}")
        return maps

    def compute_peaks(self, maps: Arrays) -> Arrays:
        """Returns the result of `measure_peaks` for the strongest cells of `maps`, from `compute_maps`.

        Both methods also take candidates from the first-order map, so they measure the same leaders on the same draws.
        """
        candidate_maps = [self._estimated_effects]
        if "exact" in self.methods:
            candidate_maps.append(get_effects(maps, "exact"))

        def get_round_patcher(first_draw: int) -> Patcher:
            if first_draw == 0:
                return self._first_patcher
            return self.create_patcher(draw_count=self.plan.per_round, first_draw=first_draw)

        candidates = select_candidates(candidate_maps, self.plan.candidate_count)
        return measure_peaks(get_round_patcher, candidates, self.plan.max_peak)

    @functools.cached_property
    def _first_patcher(self) -> Patcher:
        return self.create_patcher(draw_count=self.plan.per_round)

    @functools.cached_property
    def _estimated_effects(self) -> PatchingEffects:
        return self._first_patcher.estimate_effects()
