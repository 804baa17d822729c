import numpy as np
import pytest

from t5peek import Shift, Site, UserError
from t5peek.engine.activations import ActivationIndex, read_states
from tests import reference_t5, tiny

EXAMPLES = tiny.make_examples(12)
SELECTED = np.array([9, 2, 2, 7, 0, 11, 5])  # unsorted, with a repeat and with gaps
POSITIONS = np.array([0, 1, 0, 1, 1, 0, 1])
OFFSET = np.linspace(-1, 1, 24, dtype=np.float32)


def capture_reference_states(example, shifted_site):
    states = {}

    def edit_state(site, value):
        states[site] = value + OFFSET if site == shifted_site else value
        return states[site]

    reference_t5.run_forward(tiny.make_weights(), tiny.ONES, *example, tiny.CONFIG, edit=edit_state)
    return states


@pytest.mark.parametrize(
    ("sites", "shifted_site"),
    [
        ([Site("encoder_ff", 1, "after"), Site("decoder_ff", 1, "after")], Site("encoder_ff", 0, "after")),
        ([Site("decoder_ff", 1, "after")], Site("encoder_ff", 0, "after")),
        ([Site("decoder_ff", 0, "after"), Site("decoder_ff", 1, "after")], Site("decoder_ff", 0, "after")),
    ],
    ids=["both stacks", "only the intervention in the encoder", "shared encoding"],
)
def test_states_and_means_match_reference_in_each_variant(tiny_model, sites, shifted_site):
    model = tiny.with_device_profile(tiny_model, batch_tokens=32)  # several batches
    indices = [ActivationIndex(site, SELECTED, positions) for site in sites for positions in (POSITIONS, None)]
    states = read_states(model, EXAMPLES, indices, [[(shifted_site, Shift(OFFSET))], []], "reading")
    for variant_states, variant_site in zip(states, [shifted_site, None], strict=True):
        references = [capture_reference_states(EXAMPLES[example], variant_site) for example in SELECTED]
        for index, actual in zip(indices, variant_states, strict=True):
            tokens = [reference[index.site] for reference in references]
            if index.positions is None:
                expected = [values.mean(axis=0) for values in tokens]
            else:
                expected = [values[position] for values, position in zip(tokens, POSITIONS, strict=True)]
            np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_non_finite_states_are_rejected(tiny_model):
    site = Site("encoder_ff", 0, "after")
    with pytest.raises(UserError, match="not finite"):
        read_states(tiny_model, EXAMPLES, [ActivationIndex(site, SELECTED)], [[(site, Shift(OFFSET * np.nan))]], "")
