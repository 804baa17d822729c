import numpy as np
import pytest

from t5peek import Site
from t5peek.nn.sublayers import HEADS, SUBLAYERS

pytestmark = pytest.mark.slow


def capture_with_transformers(directory, cache):
    """Returns transformers' activations on the examples of `cache`, by site."""
    torch = pytest.importorskip("torch")
    transformers = pytest.importorskip("transformers")
    model = transformers.T5ForConditionalGeneration.from_pretrained(directory, attn_implementation="eager").eval()
    activations = {}

    def capture(module, input_site=None, output_site=None):
        module.register_forward_hook(lambda _, x, y: activations.update({input_site: x[0], output_site: y}))

    for stack in ("encoder", "decoder"):
        final = f"{stack}_final"
        capture(getattr(model, stack).final_layer_norm, Site(final, 0, "residual"), Site(final, 0, "output"))
        sublayers = [sublayer for sublayer in SUBLAYERS.values() if sublayer.stack == stack]
        for layer, block in enumerate(getattr(model, stack).block):
            for sublayer, module in zip(sublayers, block.layer, strict=True):
                body = next(module.children())
                capture(module.layer_norm, Site(sublayer.name, layer, "residual"))
                names = {"q": "q", "k": "k", "v": "v", "wi": "wi", "wi_0": "wi", "wi_1": "wi_linear"}
                for attribute in filter(lambda name, body=body: hasattr(body, name), names):
                    capture(getattr(body, attribute), None, Site(sublayer.name, layer, names[attribute]))
                sites = [Site(sublayer.name, layer, name) for name in (sublayer.unit_kind.site, "output")]
                capture(body.o if sublayer.unit_kind is HEADS else body.wo, *sites)

    shifted_ids = np.insert(cache.target_ids[:, :-1], 0, 0, axis=1)
    arguments = [torch.tensor(rows).long() for rows in (cache.input_ids, cache.get_token_mask(), shifted_ids)]
    with torch.no_grad():
        output = model(*arguments, output_attentions=True)
    for sublayer in HEADS.sublayers:
        for layer, pattern in enumerate(output[f"{sublayer.name}_attentions"]):
            activations[Site(sublayer.name, layer, "pattern")] = pattern
    return {site: values.numpy() for site, values in activations.items() if site is not None}


def select_tokens(values, site, cache):
    """Returns `[tokens, features]`, without padding."""
    by_token = values.swapaxes(1, 2) if site.name == "pattern" else values
    selected = by_token[cache.get_token_mask(site.token_stack)]
    return selected.reshape(len(selected), -1)


def test_activations_equal_those_of_transformers(tiny_directory, cache):
    activations = capture_with_transformers(tiny_directory, cache)
    assert {site.name for site in cache} - {site.name for site in activations} == {
        *("norm_scale", "normalized", "scores", "result", "after")  # transformers has no module for these
    }
    for site, values in activations.items():
        actual, expected = select_tokens(cache[site], site, cache), select_tokens(values, site, cache)
        np.testing.assert_allclose(actual, expected, atol=1e-4, err_msg=str(site))
