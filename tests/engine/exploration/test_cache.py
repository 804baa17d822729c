import dataclasses

import numpy as np
import pytest
from scipy.special import softmax

import t5peek
from t5peek import Site, UserError
from t5peek.engine.exploration.site_names import list_hook_names
from t5peek.nn.hooks import list_sites
from tests import reference_t5, tiny

WEIGHTS = tiny.make_weights()


def test_activations_equal_reference_and_are_zero_at_padding(cached_run, examples):
    logits, cache = cached_run
    assert list(cache) == list_sites(tiny.CONFIG)
    for row, example in enumerate(examples):
        expected_logits, _ = reference_t5.run_forward(WEIGHTS, tiny.ONES, *example, tiny.CONFIG)
        np.testing.assert_allclose(logits[row, : len(example.target)], expected_logits, atol=1e-4)
        assert not logits[row, len(example.target) :].any()
        for site, expected in reference_t5.capture_states(WEIGHTS, tiny.ONES, *example, tiny.CONFIG).items():
            actual = cache[Site(*site)][row]
            np.testing.assert_allclose(actual[: len(expected)], expected, atol=1e-4, err_msg=str(site))
            assert not actual[len(expected) :].any()


@pytest.mark.parametrize("sublayer", ["encoder", "decoder", "cross"])
def test_attention_sites_are_consistent(cache, sublayer):
    def read(name):
        return cache[Site(sublayer, 1, name)]

    is_query = cache.get_token_mask("encoder" if sublayer == "encoder" else "decoder")[:, None, :, None]
    np.testing.assert_allclose(softmax(read("scores"), axis=-1) * is_query, read("pattern"), atol=1e-6)
    np.testing.assert_allclose(np.einsum("bhqk,bkhd->bqhd", read("pattern"), read("v")), read("head"), atol=1e-5)
    np.testing.assert_allclose(read("result").sum(axis=2), read("output"), atol=1e-5)
    np.testing.assert_allclose(read("normalized") * read("norm_scale"), read("residual"), atol=1e-5)


def test_transformer_lens_names_are_unique_and_index_the_cache(cache):
    names = [name for site in cache for name in list_hook_names(site)]
    assert len(set(names)) == len(names)
    assert cache["decoder_blocks.2.cross_attn.hook_pattern"] is cache[Site("cross", 2, "pattern")]
    assert cache["decoder_blocks.0.hook_resid_mid2"] is cache[Site("decoder_ff", 0, "residual")]
    assert "encoder_blocks.1.mlp.hook_post" in cache
    assert cache.get("encoder_blocks.2.mlp.hook_post") is None
    with pytest.raises(KeyError, match=r"closest names are decoder_blocks\.1\.self_attn\.hook_z"):
        cache["decoder_blocks.1.attn.hook_z"]
    with pytest.raises(ValueError, match="read-only"):
        cache[Site("cross", 2, "pattern")][0] = 0


def test_names_filter_selects_sites(tiny_model, examples, cache):
    _, filtered = tiny_model.run_with_cache(*examples[3], names_filter=lambda name: name.endswith("hook_result"))
    assert [site.name for site in filtered] == ["result"] * 8
    site = Site("cross", 1, "result")
    np.testing.assert_allclose(filtered[site][0], cache[site][3, : len(examples[3].target)], atol=1e-5)
    with pytest.raises(UserError, match="names_filter"):
        filtered[Site("cross", 1, "head")]
    with pytest.raises(UserError, match="selects no activation"):
        tiny_model.run_with_cache(*examples[3], names_filter=lambda name: False)


def test_cache_does_not_depend_on_batches(tiny_model, examples, cache):
    _, actual = tiny.with_device_profile(tiny_model, batch_tokens=30).run_with_cache(*zip(*examples, strict=True))
    for site in cache:
        np.testing.assert_allclose(actual[site], cache[site], atol=1e-4, err_msg=str(site))


def test_oversized_cache_is_refused_before_running(tiny_model):
    model = tiny.with_device_profile(tiny_model, memory=10**8)
    with pytest.raises(UserError, match=r"need at least .* GB.*names_filter"):
        model.run_with_cache([[5] * 500] * 10)


def test_oversized_stack_of_heads_is_refused(cache, monkeypatch):
    size = cache.stack_head_results().values.nbytes
    monkeypatch.setattr("t5peek.engine.exploration.cache.get_available_bytes", lambda _: size - 1)
    with pytest.raises(UserError, match="heads' results need"):
        cache.stack_head_results()
    assert len(cache.stack_head_results(2).labels) == 32


def test_compact_model_has_activations_of_masked_model(tiny_model, examples):
    mask = t5peek.HeadMask.ones(tiny.CONFIG) * t5peek.NeuronMask.ones(tiny.CONFIG)
    mask.cross[:, [0, 3, 4]] = 0
    mask.encoder_ff[:, ::3] = 0
    rows = list(zip(*examples, strict=True))
    _, expected = tiny_model.run_with_cache(*rows, mask=mask)
    _, actual = t5peek.compact(tiny_model, mask).run_with_cache(*rows)
    for site in expected:
        if site.name in ("head", "result", "hidden", "output"):
            np.testing.assert_allclose(actual[site], expected[site], atol=1e-4, err_msg=str(site))
    pattern = Site("cross", 1, "pattern")
    np.testing.assert_allclose(actual[pattern], expected[pattern] * mask.cross[1, :, None, None], atol=1e-5)
    attributions = [run.logit_attrs(run.decompose_resid(stack="encoder")).values for run in (actual, expected)]
    np.testing.assert_allclose(*attributions, atol=1e-4)


@pytest.mark.parametrize("stack", ["encoder", "decoder"])
def test_components_add_up_to_the_stream(cache, stack):
    streams = cache.accumulated_resid(stack=stack)
    assert streams.labels[0] == "0_pre"
    assert streams.labels[-1] == "final_post"
    for layer, stream in enumerate(streams.values):
        np.testing.assert_allclose(cache.decompose_resid(layer, stack=stack).values.sum(axis=0), stream, atol=1e-4)
    components = cache.decompose_resid(stack=stack)
    partial_sums = components.values.cumsum(axis=0)
    np.testing.assert_allclose(cache.accumulated_resid(stack=stack, incl_mid=True).values, partial_sums, atol=1e-4)
    attention = components.values[[label.endswith("attn_out") for label in components.labels]]
    heads = cache.stack_head_results(stack=stack)
    np.testing.assert_allclose(
        heads.values.reshape(len(attention), 8, *attention.shape[1:]).sum(axis=1), attention, atol=1e-4
    )
    site = Site("cross" if stack == "decoder" else "encoder", 1, "result")
    index = heads.labels.index("L1H5_cross" if stack == "decoder" else "L1H5")
    np.testing.assert_array_equal(heads.values[index], cache[site][:, :, 5])


def test_attributions_add_up_to_logits(cached_run):
    logits, cache = cached_run
    components = cache.decompose_resid()
    attribution = cache.logit_attrs(components)
    expected = np.take_along_axis(logits, cache.target_ids[..., None], axis=-1)[..., 0]
    np.testing.assert_allclose(attribution.values.sum(axis=0), expected, atol=1e-4)
    assert len(attribution.table) == len(components.labels) * cache.get_token_mask("decoder").sum()
    difference = cache.logit_attrs(components, 7, [8, 9, 10, 11, 12]).values.sum(axis=0)
    np.testing.assert_allclose(difference, logits[..., 7] - logits[range(5), :, range(8, 13)], atol=1e-4)

    is_cross = [label.endswith("cross_attn_out") for label in components.labels]
    through_encoder = cache.logit_attrs(cache.decompose_resid(stack="encoder")).values.sum(axis=0)
    np.testing.assert_allclose(through_encoder, attribution.values[is_cross].sum(axis=0), atol=1e-4)


def test_logit_lens_equals_the_model_truncated_at_each_layer(cache, examples):
    inputs, target = examples[1]
    table = cache.apply_logit_lens(1)
    assert table["component"].unique().tolist() == cache.accumulated_resid(-1).labels
    for layer, (_, rows) in enumerate(table.groupby("component", sort=False)):
        config = dataclasses.replace(tiny.CONFIG, decoder_layers=layer)
        expected = softmax(reference_t5.run_forward(WEIGHTS, tiny.ONES, inputs, target, config)[0], axis=-1)
        np.testing.assert_allclose(rows["probability"], expected.max(axis=-1), rtol=1e-3)
        np.testing.assert_allclose(rows["target_probability"], expected[range(len(target)), target], rtol=1e-3)
        ranks = 1 + (-expected).argsort().argsort()
        assert rows["target_rank"].tolist() == ranks[range(len(target)), target].tolist()


def test_attributions_include_the_scale_of_a_tied_output(tiny_model, examples):
    config = dataclasses.replace(tiny.CONFIG, tied_output=True, scaled_output=True, encoder_layers=0, decoder_layers=0)
    logits, cache = tiny.with_weights(tiny_model, tiny.make_weights(config), config).run_with_cache(*examples[0])
    np.testing.assert_allclose(cache.logit_attrs(cache.decompose_resid(), 9).values[0], logits[..., 9], atol=1e-5)
    np.testing.assert_allclose(cache.apply_logit_lens()["probability"], softmax(logits[0], -1).max(-1), rtol=1e-4)


def test_edit_of_the_stream_is_a_component(tiny_model, examples):
    shifts = [
        (Site(sublayer, 0, name), t5peek.Shift(np.float32(2)))
        for sublayer, name in (("decoder_ff", "after"), ("cross", "head"))
    ]
    logits, cache = tiny_model.run_with_cache(*examples[0], interventions=shifts)
    components = cache.decompose_resid()
    np.testing.assert_allclose(components.values[components.labels.index("0_post_edit")], 2, atol=1e-5)
    np.testing.assert_allclose(cache.logit_attrs(components, 9).values.sum(axis=0), logits[..., 9], atol=1e-4)
    with pytest.raises(UserError, match="cannot be attributed"):
        cache.logit_attrs(cache.decompose_resid(stack="encoder"))


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ("two words", "tokens, not one"),
        ([1, 2], "one for each of the 5"),
        (256, "from 0 to 255"),
        (1.5, "not token ids"),
    ],
)
def test_invalid_attribution_tokens_are_refused(cache, tokens, message):
    with pytest.raises(UserError, match=message):
        cache.logit_attrs(cache.decompose_resid(), tokens)


def test_attention_view_has_one_example_without_padding(cache, examples):
    [view] = cache.show_attention("cross", 2, example=1).maps
    assert view.keys == cache.get_str_tokens("encoder", 1)
    assert view.pattern.shape == (8, len(examples[1].target), len(examples[1].inputs))
    np.testing.assert_allclose(view.pattern.sum(axis=-1), 1, atol=1e-5)
    assert len(cache.show_attention().maps) == 8
    with pytest.raises(UserError, match="no attention pattern"):
        cache.show_attention("encoder", 2)
