"""Attribution and patching against the NumPy reference, against PyTorch hooks, and against their own identities."""

import dataclasses
import functools

import numpy as np
import pytest

import t5peek
from t5peek import Site, UserError
from t5peek.engine.batching import TokenizedExample
from t5peek.methods.attribution.components import (
    EMBEDDING,
    Component,
    list_outputs,
    list_stream_states,
    parse_receivers,
)
from t5peek.methods.attribution.direct import attribute_directly, find_promoted_tokens, list_direct_components
from t5peek.methods.attribution.patching import PairPatcher, Start
from t5peek.methods.attribution.paths import list_senders, patch_paths
from t5peek.methods.attribution.token_attribution import attribute_to_tokens
from t5peek.methods.contrast_pairs import ContrastPair
from t5peek.nn.sublayers import HEADS, list_sublayers
from tests import reference_t5, tiny

CONFIG = tiny.CONFIG
T5_1_0 = dataclasses.replace(CONFIG, activation="relu", gated=False, tied_output=True, scaled_output=True)
WEIGHTS = {name: value.astype(float) for name, value in tiny.make_weights().items()}
# The corrupted question is longer, and its tokens 1 and 2 both take the clean token 1.
PAIR = ContrastPair(clean=[9, 20, 31, 40, 1], corrupted=[9, 77, 78, 31, 40, 1], answer=[5, 50, 1], contrast=[5, 60, 1])
SOURCE_POSITIONS = [0, 1, 1, 2, 3, 4]
EQUAL_LENGTH_PAIR = PAIR._replace(clean=[9, 20, 21, 31, 40, 1])
EXAMPLE = TokenizedExample(PAIR.clean, PAIR.answer)
OUTPUTS = list_outputs(CONFIG)
COMPONENTS = [*OUTPUTS, *list_stream_states(CONFIG, {"encoder": 6, "decoder": 3})]


def compute_reference_metric(inputs, create_edit=lambda target: lambda site, value: value, masks=tiny.ONES):
    log_probs = [
        reference_t5.compute_log_prob(WEIGHTS, masks, inputs, target, CONFIG, edit=create_edit(target))
        for target in PAIR.targets
    ]
    return log_probs[0] - log_probs[1]


@functools.cache
def capture_clean_states(target):
    return reference_t5.capture_states(WEIGHTS, tiny.ONES, PAIR.clean, target, CONFIG)


def patch_reference(component, weight=1.0, masks=tiny.ONES):
    site, head, position = component
    if site.name == "residual":  # the reference names a stream after what wrote it
        if site == ("decoder", 0, "residual"):
            return compute_reference_metric(PAIR.corrupted, masks=masks)
        site = Site(f"{site.stack}_ff", site.layer - 1, "after") if site.layer else EMBEDDING.site
    index = (slice(None) if position is None else position, *([] if head is None else [head]))

    def create_edit(target):
        if masks is tiny.ONES:
            clean = capture_clean_states(tuple(target))[site]
        else:
            clean = reference_t5.capture_states(WEIGHTS, masks, PAIR.clean, target, CONFIG)[site]
        clean = clean[SOURCE_POSITIONS] if site.stack == "encoder" else clean

        def edit(name, value):
            if name == site:
                value = value.copy()
                value[index] += weight * (clean[index] - value[index])
            return value

        return edit

    return compute_reference_metric(PAIR.corrupted, create_edit, masks)


@pytest.fixture(scope="module")
def model(tiny_model):
    """Its batches have 16 slots for the decoder and 8 for the encoder, so a sweep takes several."""
    return tiny.with_device_profile(tiny_model, batch_tokens=320)


@pytest.fixture(scope="module")
def patcher(model):
    return PairPatcher(model, PAIR)


def test_activation_patching_equals_reference(patcher):
    assert patcher.clean.metric == pytest.approx(compute_reference_metric(PAIR.clean), abs=1e-4)
    actual = patcher.patch_components([[component] for component in COMPONENTS])
    np.testing.assert_allclose(actual, list(map(patch_reference, COMPONENTS)), atol=1e-4)
    assert np.ptp(actual) > 0.1


def test_head_sweep_equals_reference(model):
    table = t5peek.patch_heads(model, *PAIR)
    assert len(table) == 8 * 8
    clean, corrupted = map(compute_reference_metric, PAIR[:2])
    for sublayer, layer, head, metric, recovered in table[::5].itertuples(index=False):
        assert metric == pytest.approx(patch_reference((Site(sublayer, layer, "head"), head, None)), abs=1e-4)
        assert recovered == pytest.approx((metric - corrupted) / (clean - corrupted), abs=1e-3)
    with pytest.raises(UserError, match="nothing to recover"):
        t5peek.patch_heads(model, *PAIR._replace(corrupted=PAIR.clean))
    with pytest.raises(UserError, match="one text or one row"):
        t5peek.patch_heads(model, ["Who?", "What?"], "Why?", "it")


def test_attribution_patching_is_derivative_of_reference(patcher):
    components = COMPONENTS[::5]
    step = 1e-4
    expected = [(patch_reference(item, step) - patch_reference(item, -step)) / (2 * step) for item in components]
    np.testing.assert_allclose(patcher.estimate_components(components) - patcher.corrupted.metric, expected, atol=1e-4)


def test_patching_everything_gives_clean_metric_and_nothing_corrupted_metric(model, patcher):
    decoder_outputs = [item for item in OUTPUTS if item.site.stack == "decoder"]
    encoder_states = [item for item in COMPONENTS if item.site == ("encoder", 1, "residual")]
    variants = [decoder_outputs, encoder_states, []]
    starts = [Start("decoder", 0), Start("encoder", 1), Start("encoder", 0)]
    equal_length = PairPatcher(model, EQUAL_LENGTH_PAIR)
    for instance, expected_indices in ((equal_length, [0, 1]), (patcher, [0])):
        metrics = instance.measure_variants(variants * 6, starts * 6)  # enough to share a sweep's batch shape
        np.testing.assert_allclose(metrics[expected_indices], instance.clean.metric, atol=1e-4)
        assert metrics[2] == pytest.approx(instance.corrupted.metric, abs=1e-4)
        assert abs(instance.clean.metric - instance.corrupted.metric) > 0.1


def test_compact_model_with_a_standing_mask_equals_masked_reference(model):
    pruned, halved = t5peek.HeadMask.ones(CONFIG), t5peek.HeadMask.ones(CONFIG)
    for name in pruned.factors:
        pruned.factors[name][:, [0, 3, 4]] = 0
        halved.factors[name][:, [1, 6]] = 0.5
    masks = (pruned * halved).factors
    weights = tiny.make_weights()
    for sublayer_id in list_sublayers(CONFIG, HEADS.sublayers):
        weights[sublayer_id.output_matrix] *= masks[sublayer_id.sublayer.name][sublayer_id.layer, :, None]
    components = OUTPUTS[::2]
    expected = [patch_reference(component, masks=masks) for component in components]
    receivers = parse_receivers("logits", CONFIG)
    results = []
    for variant in (t5peek.compact(model, pruned).intervene(mask=halved), model.replace_params(weights)):
        patcher = PairPatcher(tiny.with_device_profile(variant, batch_tokens=320), PAIR)
        np.testing.assert_allclose(patcher.patch_components([[item] for item in components]), expected, atol=1e-4)
        direct = attribute_directly(variant, EXAMPLE, 1, {1: 60})[1]
        np.testing.assert_allclose(direct.components.sum(axis=0), direct.explained_logits, atol=1e-4)
        paths = patch_paths(patcher, list_senders(CONFIG, receivers), receivers)
        results.append(np.concatenate([paths, direct.components.ravel(), direct.input_tokens.ravel()]))
    np.testing.assert_allclose(*results, atol=1e-4)


@pytest.mark.parametrize("config", [CONFIG, T5_1_0], ids=["untied", "tied"])
def test_direct_attribution_adds_up_to_logit(model, config):
    weights = tiny.make_weights(config)
    model = tiny.with_weights(model, weights, config)
    logits, direct = attribute_directly(model, EXAMPLE, 1, {1: 60})
    expected_logits, _ = reference_t5.run_forward(weights, tiny.ONES, PAIR.clean, PAIR.answer, config)
    np.testing.assert_allclose(logits, expected_logits, atol=1e-4)
    expected = expected_logits[range(3), PAIR.answer] - [0, expected_logits[1, 60], 0]
    np.testing.assert_allclose(direct.components.sum(axis=0), expected, atol=1e-4)

    shares = dict(zip(list_direct_components(config), direct.components[:, 1], strict=True))
    for layer in range(config.decoder_layers):
        heads = [shares[Component(Site("cross", layer, "head"), head)] for head in range(config.num_heads)]
        np.testing.assert_allclose(direct.input_tokens[layer].sum(axis=1), heads, atol=1e-4)
        feed_forward = shares[Component(Site("decoder_ff", layer, "output"))]
        assert direct.neurons[layer].sum() == pytest.approx(feed_forward, abs=1e-4)


def test_replaced_head_has_no_share_from_input_tokens(model):
    offset = np.zeros((CONFIG.num_heads, CONFIG.d_kv), np.float32)
    offset[2] = [3, -3, 3, 3]
    edited = model.intervene(interventions=(Site("cross", 2, "head"), t5peek.Shift(offset)))
    input_tokens = attribute_directly(edited, EXAMPLE, 1, {1: 60})[1].input_tokens[2]
    assert np.flatnonzero(~input_tokens.any(axis=1)).tolist() == [2]


def test_promoted_tokens_follow_sign_of_activation(model):
    vector = WEIGHTS["decoder/1/feed_forward/wo"][:, 7] * WEIGHTS["decoder/final_norm"]
    order = np.argsort(WEIGHTS["output"] @ vector).tolist()
    actual = find_promoted_tokens(model, np.array([1, 1]), np.array([7, 7]), np.array([1, -1]), 3)
    assert actual.tolist() == [order[:-4:-1], order[:3]]


def test_token_attribution_equals_finite_differences_of_reference(model):
    def compute_metric_at(embeddings):
        return compute_reference_metric(
            PAIR.clean, lambda _: lambda site, value: embeddings if site == EMBEDDING.site else value
        )

    def differentiate(point, direction, position):
        move = np.zeros_like(point)
        move[position] = 1e-4 * direction[position]
        return (compute_metric_at(point + move) - compute_metric_at(point - move)) / 2e-4

    embeddings = WEIGHTS["embedding"][PAIR.clean]
    baseline = WEIGHTS["embedding"][[0, 0, 0, 0, 1]]
    actual = attribute_to_tokens(model, PAIR, tolerance=1e-3, max_steps=256)
    assert actual.is_converged
    expected = [differentiate(embeddings, embeddings, position) for position in range(5)]
    np.testing.assert_allclose(actual.gradient_x_input, expected, atol=1e-4)
    change = compute_metric_at(embeddings) - compute_metric_at(baseline)
    assert actual.integrated_gradients.sum() == pytest.approx(change, rel=1e-3)
    nodes, node_weights = np.polynomial.legendre.leggauss(64)
    direction = embeddings - baseline
    slopes = [differentiate(baseline + (node + 1) / 2 * direction, direction, 1) for node in nodes]
    assert actual.integrated_gradients[1] == pytest.approx(node_weights / 2 @ slopes, abs=2e-3)
    assert not attribute_to_tokens(model, PAIR, tolerance=1e-3, max_steps=15).is_converged


@pytest.mark.parametrize("text", ["cross.3", "cross.0.8", "ff.1", "decoder_ff.1.2", "cross.1.2.o", "logits+cross", ""])
def test_invalid_receiver_is_rejected(text):
    with pytest.raises(UserError, match="receivers has"):
        parse_receivers(text, CONFIG)


class TorchReference:
    """Path patching as Wang et al. describe it: freeze every other component, record the receivers, and run again."""

    def __init__(self, directory):
        self.torch = pytest.importorskip("torch")
        self.model = pytest.importorskip("transformers").T5ForConditionalGeneration.from_pretrained(directory).eval()
        self.record = functools.cache(self.record)

    def register(self, site, edit):
        if site == EMBEDDING.site:
            module = self.model.encoder.block[0]
        elif site.sublayer == "decoder_final":
            module = self.model.decoder.final_layer_norm
        else:
            sublayers = getattr(self.model, site.stack).block[site.layer].layer
            if site.name == "output":
                return sublayers[-1].DenseReluDense.register_forward_hook(lambda _, inputs, output: edit(output))
            attention = sublayers[1].EncDecAttention if site.sublayer == "cross" else sublayers[0].SelfAttention
            if site.name != "head":
                return getattr(attention, site.name).register_forward_hook(lambda _, inputs, output: edit(output))
            module = attention.o
        return module.register_forward_pre_hook(lambda _, inputs: (edit(inputs[0]), *inputs[1:]))

    def run(self, inputs, edits):
        """Runs both targets as one batch."""
        handles = [self.register(*pair) for pair in edits]
        targets = self.torch.tensor(EQUAL_LENGTH_PAIR.targets)
        shifted = self.torch.nn.functional.pad(targets[:, :-1], (1, 0))
        with self.torch.no_grad():
            logits = self.model(input_ids=self.torch.tensor([inputs] * 2), decoder_input_ids=shifted).logits
        for handle in handles:
            handle.remove()
        log_probs = logits.log_softmax(-1).gather(-1, targets[..., None]).sum((1, 2))
        return float(log_probs[0] - log_probs[1])

    def record(self, inputs):
        values = {}
        sites = {component.site for component in [EMBEDDING, *OUTPUTS]}
        self.run(inputs, [(site, functools.partial(values.setdefault, site)) for site in sites])
        return values

    def build_patch(self, component, values):
        site, head, _ = component
        features = slice(None) if head is None else slice(head * CONFIG.d_kv, (head + 1) * CONFIG.d_kv)

        def edit(value):
            value = value.clone()
            value[..., features] = values[site][..., features]
            return value

        return site, edit

    def patch_head(self, component):
        clean = self.record(tuple(EQUAL_LENGTH_PAIR.clean))
        return self.run(EQUAL_LENGTH_PAIR.corrupted, [self.build_patch(component, clean)])

    def patch_path(self, sender, receivers):
        clean, corrupted = (self.record(tuple(inputs)) for inputs in EQUAL_LENGTH_PAIR[:2])
        values = {}
        edits = [(site, functools.partial(values.setdefault, site)) for site, *_ in receivers]
        edits += [self.build_patch(Component(site), corrupted) for site in corrupted]
        self.run(EQUAL_LENGTH_PAIR.corrupted, [*edits, self.build_patch(sender, clean)])
        return self.run(EQUAL_LENGTH_PAIR.corrupted, [self.build_patch(item, values) for item in receivers])


@pytest.mark.slow
def test_patching_equals_pytorch_hooks(model, tiny_directory, request):
    reference = TorchReference(tiny_directory)
    request.addfinalizer(functools.partial(reference.torch.set_num_threads, reference.torch.get_num_threads()))
    reference.torch.set_num_threads(1)  # on tiny matrices, threads only wait for each other
    patcher = PairPatcher(model, EQUAL_LENGTH_PAIR)
    actual = patcher.patch_components([[component] for component in OUTPUTS[::2]])
    np.testing.assert_allclose(actual, list(map(reference.patch_head, OUTPUTS[::2])), atol=1e-4)
    for text in ("logits", "cross.*.*.v", "encoder.1.2.k+cross.1.3+decoder_ff.2"):
        receivers = parse_receivers(text, CONFIG)
        senders = list_senders(CONFIG, receivers)[::2]
        actual = patch_paths(patcher, senders, receivers)
        np.testing.assert_allclose(actual, [reference.patch_path(sender, receivers) for sender in senders], atol=1e-4)
        assert np.ptp(actual) > 0.01
