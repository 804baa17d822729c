"""Path patching (Wang et al. 2023): a sender's change reaches chosen receivers directly, and nothing else."""

from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Array, Float

from t5peek.engine.exploration.decomposition import compute_head_results
from t5peek.engine.sharding import gather_to_host, replicate
from t5peek.methods.attribution.components import EMBEDDING, Component, get_entry_site, get_forward_order, list_outputs
from t5peek.methods.attribution.patching import PairPatcher, StackPass, Start
from t5peek.nn.capture import CaptureActivation
from t5peek.nn.config import T5Config
from t5peek.nn.hooks import Interventions, Site
from t5peek.nn.interventions import Patch
from t5peek.nn.sublayers import HEADS, SUBLAYERS, SublayerId
from t5peek.nn.units import get_unit_indices


def list_senders(config: T5Config, receivers: Sequence[Component]) -> list[Component]:
    """Returns the input embedding, heads and feed-forward sublayers under `config` that precede any of `receivers`."""
    input_sites = {_get_input_site(config, receiver.site) for receiver in receivers}
    candidates = [EMBEDDING, *list_outputs(config)]
    return [sender for sender in candidates if any(_is_upstream(config, sender.site, site) for site in input_sites)]


def patch_paths(
    patcher: PairPatcher, senders: Sequence[Component], receivers: Sequence[Component]
) -> Float[np.ndarray, " senders"]:
    """Patches the direct paths from each sender to all receivers.

    A first pass gives each receiver the corrupted run's residual stream, plus the difference between the sender's clean
    and corrupted outputs. A second pass takes the receivers' values from the first, and recomputes all that follows.

    Args:
        patcher: Has the model and both runs.
        senders: From `list_senders`.
        receivers: From `parse_receivers`.

    Returns:
        The metric for each of `senders`.
    """
    model = patcher.model
    config = model.config
    receiver_weights = _build_head_weights(config, receivers)
    input_sites = {site: _get_input_site(config, site) for site in receiver_weights}
    changed_indices = [index for index, sender in enumerate(senders) if patcher.has_changed(sender)]
    changed = [senders[index] for index in changed_indices]
    changes = [_compute_output_changes(patcher, changed, index) for index in range(len(patcher.clean.activations))]

    def build_receiver_patches(stack_pass: StackPass) -> Interventions:
        stack, target_index, variants, run = stack_pass
        sites = [site for site in receiver_weights if site.token_stack == stack]
        if not sites:
            return ()
        slot_indices = np.arange(variants.size, dtype=np.int32).reshape(variants.shape)
        overwrites = []
        for input_site in dict.fromkeys(input_sites[site] for site in sites):
            streams = np.repeat(patcher.corrupted.activations[target_index][input_site][None], variants.size, axis=0)
            for stream, index in zip(streams, variants.flat, strict=True):
                if _is_upstream(config, changed[index].site, input_site):
                    stream += changes[target_index][index]
            weights = np.ones((*variants.shape, streams.shape[1]), np.float32)
            overwrites.append((input_site, Patch(replicate(streams, model.mesh), slot_indices, weights)))
        if sites == [input_sites[sites[0]]]:  # the logits' receiver is the stream itself
            return overwrites
        outputs = run([*overwrites, *((site, CaptureActivation()) for site in sites)]).outputs
        patches = []
        for site in sites:
            values = outputs[site][-1]
            weights = np.multiply.outer(np.ones(values.shape[:3], np.float32), receiver_weights[site])
            patches.append((site, Patch(_merge_groups(values), slot_indices, weights)))
        return patches

    metrics = np.full(len(senders), patcher.corrupted.metric)
    start = Start.find_earliest(config, input_sites.values())
    no_components: list[list[Component]] = [[] for _ in changed]
    metrics[changed_indices] = patcher.measure_variants(no_components, [start] * len(changed), build_receiver_patches)
    return metrics


def _get_input_site(config: T5Config, site: Site) -> Site:
    """Returns the residual stream that the receiver at `site` reads."""
    if site.token_stack != site.stack:
        return get_entry_site(config, "encoder", config.encoder_layers)
    return site._replace(name="residual")


def _is_upstream(config: T5Config, sender: Site, stream: Site) -> bool:
    return sender.stack == stream.stack and get_forward_order(config, sender) < get_forward_order(config, stream)


def _build_head_weights(config: T5Config, receivers: Sequence[Component]) -> dict[Site, np.ndarray]:
    """Returns 1 for each selected head of each site, or a scalar 1 for a site without heads."""
    weights: dict[Site, np.ndarray] = {}
    for site, head, _ in receivers:
        shape = [config.num_heads] if site.name in HEADS.input_matrices else []
        weights.setdefault(site, np.zeros(shape, np.float32))[... if head is None else head] = 1
    return weights


def _compute_output_changes(
    patcher: PairPatcher, senders: Sequence[Component], target_index: int
) -> list[Float[np.ndarray, "length d_model"]]:
    """Returns what each of `senders` adds to the stream in the clean run, minus what it adds in the corrupted run."""
    model = patcher.model
    clean = patcher.clean.activations[target_index]
    corrupted = patcher.corrupted.activations[target_index]
    changes: dict[Component, np.ndarray] = {}
    for site in dict.fromkeys(sender.site for sender in senders):
        difference = clean[site] - corrupted[site]
        if site.name != HEADS.site:
            changes[Component(site)] = difference
            continue
        sublayer_id = SublayerId(SUBLAYERS[site.sublayer], site.layer)
        kernel = gather_to_host(model.weights[sublayer_id.output_matrix], model.mesh).astype(np.float32, copy=False)
        results = compute_head_results(difference[None], kernel)[0]
        heads = get_unit_indices(model.config, model.retained_units, sublayer_id).tolist()
        changes |= {Component(site, head): results[:, index] for index, head in enumerate(heads)}
    return [changes[sender] for sender in senders]


@jax.jit
def _merge_groups(values: Float[Array, "groups examples *rest"]) -> Float[Array, "runs *rest"]:
    return values.reshape(-1, *values.shape[2:])
