"""Activation and attribution patching: runs the corrupted question with some activations of the clean one."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from t5peek.engine.batching import Batch, TokenizedExample, round_up_length, round_up_to_power_of_two
from t5peek.engine.model import Model
from t5peek.engine.sharding import gather_to_host, replicate, shard_batch
from t5peek.engine.teacher_forcing import run_forward
from t5peek.methods.attribution.components import (
    EMBEDDING,
    Component,
    get_entry_site,
    get_forward_order,
    get_output_site,
)
from t5peek.methods.attribution.metric_runs import build_copies, differentiate_metric, measure_metric
from t5peek.methods.contrast_pairs import ContrastPair, align_tokens
from t5peek.nn.capture import CaptureActivation
from t5peek.nn.config import STACKS, Stack, T5Config
from t5peek.nn.hooks import HookSchedule, Interventions, Site
from t5peek.nn.interventions import Patch
from t5peek.nn.layout import take_rows
from t5peek.nn.network import CrossAttentionCache
from t5peek.nn.sublayers import BLOCK_SUBLAYERS, HEADS, SUBLAYERS, SublayerId
from t5peek.nn.units import get_unit_indices

# A batch starts at its earliest patch, so a large one recomputes layers for the others. These divide the device's
# preferred number of tokens.
_BATCH_DIVISORS: dict[Stack, int] = {"encoder": 6, "decoder": 7}

Activations = dict[Site, Float[np.ndarray, "length *features"]]


class Recording(NamedTuple):
    """One question's run.

    Attributes:
        metric: The pair's metric.
        activations: For each of the pair's targets, padded. Those of the encoder are the same for both.
        cross_cache: The encoder's output, with one example in each group.
    """

    metric: float
    activations: list[Activations]
    cross_cache: CrossAttentionCache


class StackPass(NamedTuple):
    """One stack's pass over a batch of variants.

    Attributes:
        stack: The encoder's pass includes cross-attention's keys and values.
        target_index: Into `ContrastPair.targets`. It is 0 for the encoder.
        variants: The index of the variant in each slot.
        run: Runs the pass under some patches, and returns its schedule.
    """

    stack: Stack
    target_index: int
    variants: Int[np.ndarray, "groups examples"]
    run: Callable[[Interventions], HookSchedule]


class Start(NamedTuple):
    """The first layer that a variant changes. Only the final norm follows a layer equal to the stack's depth."""

    stack: Stack
    layer: int

    @classmethod
    def find_earliest(cls, config: T5Config, sites: Iterable[Site]) -> "Start":
        """Returns the start of a variant that changes `sites` of a model with `config`."""
        index, layer = min((STACKS.index(site.stack), get_forward_order(config, site)[0]) for site in sites)
        return cls(STACKS[index], layer)


PatchBuilder = Callable[[StackPass], Interventions]


class PairPatcher:
    """Records the clean and the corrupted run of a pair, and measures variants of the corrupted one.

    Args:
        model: The model.
        pair: With a corrupted question.

    Attributes:
        clean: The clean run, whose encoder activations are aligned to the corrupted question's tokens.
        corrupted: The corrupted run.
    """

    def __init__(self, model: Model, pair: ContrastPair) -> None:
        self.model = model
        self._pair = pair
        config = model.config
        self._patched_sites: dict[Stack, list[Site]] = {
            stack: [
                site
                for layer in range(config.get_layer_count(stack))
                for site in (
                    get_entry_site(config, stack, layer),
                    *(get_output_site(sublayer, layer) for sublayer in BLOCK_SUBLAYERS[stack]),
                )
            ]
            for stack in STACKS
        }
        self.corrupted = self._record_run(pair.corrupted)
        self.clean = self._record_run(pair.clean)
        alignment = align_tokens(pair.clean, pair.corrupted)
        matched = np.flatnonzero(alignment.has_counterpart)
        for site in [site for site in self.clean.activations[0] if site.stack == "encoder"]:
            aligned = self.corrupted.activations[0][site].copy()
            aligned[matched] = self.clean.activations[0][site][alignment.positions[matched]]
            for activations in self.clean.activations:
                activations[site] = aligned
        self._clean_values = self._place_activations(self.clean)
        self._corrupted_values = self._place_activations(self.corrupted)

    def patch_components(self, variants: Sequence[Sequence[Component]]) -> Float[np.ndarray, " variants"]:
        """Returns the metric for each of `variants`, with all its components taken from the clean run."""
        changed = [[component for component in variant if self.has_changed(component)] for variant in variants]
        indices = [index for index, variant in enumerate(changed) if variant]
        starts = [Start.find_earliest(self.model.config, (site for site, *_ in changed[index])) for index in indices]
        metrics = np.full(len(variants), self.corrupted.metric)
        metrics[indices] = self.measure_variants([changed[index] for index in indices], starts)
        return metrics

    def estimate_components(self, components: Sequence[Component]) -> Float[np.ndarray, " components"]:
        """Returns the first-order estimate of the metric with each of `components` patched, from one backward pass."""
        batches = self._build_batches(self._pair.corrupted, 1, is_padded=True)
        shape = batches[0].indices.shape

        def build_patches(weights: list[dict[Site, Array]]) -> list[Interventions]:
            return [self._build_patches(index, target_weights) for index, target_weights in enumerate(weights)]

        zeros = [
            {site: self._create_weights(site, index, shape) for stack in STACKS for site in self._patched_sites[stack]}
            for index in range(len(batches))
        ]
        gradients, _ = differentiate_metric(self.model, self._pair, batches, build_patches, zeros)
        gains = [
            sum(target_gradients[component.site][0, 0][_to_index(component)].sum() for target_gradients in gradients)
            for component in components
        ]
        return self.corrupted.metric + np.array(gains, float)

    def has_changed(self, component: Component) -> bool:
        """Returns whether `component` differs between the runs. A pruned head does not."""
        site, head, _ = component
        if head is not None:
            heads = get_unit_indices(
                self.model.config, self.model.retained_units, SublayerId(SUBLAYERS[site.sublayer], site.layer)
            ).tolist()
            if head not in heads:
                return False
            component = component._replace(head=heads.index(head))
        index = _to_index(component)
        runs = zip(self.clean.activations, self.corrupted.activations, strict=True)
        return any((clean[site][index] != corrupted[site][index]).any() for clean, corrupted in runs)

    def measure_variants(
        self,
        variants: Sequence[Sequence[Component]],
        starts: Sequence[Start],
        build_further_patches: PatchBuilder = lambda _: (),
    ) -> Float[np.ndarray, " variants"]:
        """Runs variants of the corrupted run, without the layers before their starts.

        Args:
            variants: The components that each takes from the clean run.
            starts: One for each variant. One that starts in the decoder uses the recorded output of the encoder.
            build_further_patches: Returns patches that apply after those of `variants`.

        Returns:
            The metric of each variant.
        """
        metrics = np.zeros(len(variants))
        if not variants:
            return metrics
        model = self.model
        group_count = model.batcher.group_count
        encoder_slots, decoder_slots = self._choose_slot_counts(len(variants))
        batches = self._build_batches(self._pair.corrupted, decoder_slots, is_padded=False)
        encoder_batch = build_copies(model, TokenizedExample(self._pair.corrupted), encoder_slots, is_padded=False)

        def prepare_pass(
            stack: Stack, target_index: int, indices: np.ndarray, run_stack: Callable[[HookSchedule], object]
        ) -> HookSchedule:
            first_start = starts[indices.flat[0]]  # the earliest
            first_layer = first_start.layer if first_start.stack == stack else 0
            patches = self._build_entry_patches(stack, target_index, first_layer, indices.shape)
            weights = self._select_components(stack, target_index, variants, indices)
            patches += self._build_patches(target_index, weights)

            def run_patched(further_patches: Interventions) -> HookSchedule:
                schedule = HookSchedule(model.config, [*patches, *further_patches], {stack: first_layer})
                run_stack(schedule)
                return schedule

            further_patches = build_further_patches(StackPass(stack, target_index, indices, run_patched))
            return HookSchedule(model.config, [*patches, *further_patches], {stack: first_layer})

        def build_cross_cache(indices: np.ndarray) -> CrossAttentionCache:
            if starts[indices.flat[0]].stack == "decoder":
                return corrupted_cache
            encode = functools.partial(model.network.encode, encoder_batch.inputs)
            return encode(prepare_pass("encoder", 0, indices, encode))

        rows = shard_batch(np.zeros(encoder_batch.indices.shape, np.int32), model.mesh)
        corrupted_cache = take_rows(self.corrupted.cross_cache, rows)
        order = sorted(range(len(starts)), key=lambda index: (STACKS.index(starts[index].stack), starts[index].layer))
        order += order[-1:] * (-len(order) % (group_count * decoder_slots))
        for parts in np.reshape(order, (-1, decoder_slots // encoder_slots, group_count, encoder_slots)):
            indices = np.concatenate(parts, axis=1)
            cross_cache = _join_examples(list(map(build_cross_cache, parts)))
            schedules = []
            for target_index, batch in enumerate(batches):
                decode = functools.partial(run_forward, model.network, batch, cross_cache=cross_cache)
                schedules.append(prepare_pass("decoder", target_index, indices, decode))
            metrics[indices] = np.asarray(measure_metric(model, self._pair, batches, cross_cache, schedules))
        return metrics

    def _record_run(self, inputs: Sequence[int]) -> Recording:
        model = self.model
        config = model.config
        sites = {*self._patched_sites["encoder"], *self._patched_sites["decoder"]}
        sites |= {site._replace(name="residual") for site in sites}
        sites.add(EMBEDDING.site)
        sites |= {get_entry_site(config, stack, config.get_layer_count(stack)) for stack in STACKS}
        captures = [(site, CaptureActivation()) for site in sorted(sites)]
        batches = self._build_batches(inputs, 1, is_padded=True)
        schedules = [HookSchedule(model.config, captures) for _ in batches]
        cross_cache = model.network.encode(batches[0].inputs, schedules[0])
        metric = float(np.asarray(measure_metric(model, self._pair, batches, cross_cache, schedules))[0, 0])
        outputs = gather_to_host([schedule.outputs for schedule in schedules], model.mesh)
        activations = [{site: (outputs[0] | own)[site][-1][0, 0] for site in sites} for own in outputs]
        return Recording(metric, activations, cross_cache)

    def _place_activations(self, recording: Recording) -> list[dict[Site, Array]]:
        """Returns each activation as `Patch.recorded`."""
        return replicate(jax.tree.map(lambda values: values[None], recording.activations), self.model.mesh)

    def _build_batches(self, inputs: Sequence[int], slot_count: int, *, is_padded: bool) -> list[Batch]:
        examples = self._pair.list_examples(inputs)
        return [build_copies(self.model, example, slot_count, is_padded=is_padded) for example in examples]

    def _choose_slot_counts(self, variant_count: int) -> tuple[int, int]:
        """Returns the encoder's slots in each group, and the decoder's, which are a multiple of those."""
        planner = self.model.memory_planner
        input_length = len(self._pair.corrupted)
        target_length = max(map(len, self._pair.targets))
        length = round_up_length(input_length) + round_up_length(target_length)
        needed_slots = round_up_to_power_of_two(math.ceil(variant_count / self.model.batcher.group_count))
        max_slots = max(min(needed_slots, planner.choose_batch_tokens(length) // length), 1)

        def count_preferred_slots(stack: Stack, token_count: int) -> int:
            return min(math.ceil(planner.device.batch_tokens / (_BATCH_DIVISORS[stack] * token_count)), max_slots)

        decoder_slots = count_preferred_slots("decoder", target_length)
        part_count = max(round(decoder_slots / count_preferred_slots("encoder", input_length)), 1)
        encoder_slots = decoder_slots // part_count
        return encoder_slots, encoder_slots * part_count

    def _create_weights(self, site: Site, target_index: int, shape: tuple[int, ...]) -> np.ndarray:
        """Returns the `Patch.weights` that change nothing at `site`, for a batch whose indices have `shape`."""
        length = len(self.corrupted.activations[target_index][site])
        head_axes = [self.model.config.num_heads] if site.name == HEADS.site else []
        return np.zeros((*shape, length, *head_axes), np.float32)

    def _select_components(
        self, stack: Stack, target_index: int, variants: Sequence[Sequence[Component]], indices: np.ndarray
    ) -> dict[Site, np.ndarray]:
        """Returns weights for every site of `stack`, so that all its layers share one compiled program."""
        weights = {site: self._create_weights(site, target_index, indices.shape) for site in self._patched_sites[stack]}
        for slot, index in np.ndenumerate(indices):
            for component in variants[index]:
                if component.site.stack == stack:
                    weights[component.site][slot][_to_index(component)] = 1
        return weights

    def _build_patches(self, target_index: int, weights: Mapping[Site, Array | np.ndarray]) -> list[tuple[Site, Patch]]:
        clean_values = self._clean_values[target_index]
        return [
            (site, Patch(clean_values[site], np.zeros(site_weights.shape[:2], np.int32), site_weights))
            for site, site_weights in weights.items()
        ]

    def _build_entry_patches(
        self, stack: Stack, target_index: int, first_layer: int, shape: tuple[int, ...]
    ) -> list[tuple[Site, Patch]]:
        """Returns patches that overwrite the stream that enters `first_layer`, and have no effect in later layers."""
        config = self.model.config
        patches = []
        for layer in range(first_layer, config.get_layer_count(stack) + 1):
            site = get_entry_site(config, stack, layer)
            weights = self._create_weights(site, target_index, shape) + (layer == first_layer)
            patches.append(
                (site, Patch(self._corrupted_values[target_index][site], np.zeros(shape, np.int32), weights))
            )
        return patches


def _to_index(component: Component) -> tuple[slice | int, ...]:
    """Returns the index of `component` in a `[length, *heads]` array. A position past the end selects nothing."""
    positions = slice(None) if component.position is None else slice(component.position, component.position + 1)
    return (positions,) if component.head is None else (positions, component.head)


@jax.jit
def _join_examples(caches: list[CrossAttentionCache]) -> CrossAttentionCache:
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *caches)
