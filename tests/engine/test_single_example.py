import logging

import jax
import numpy as np

from tests import reference_t5, tiny


def test_usual_lengths_share_programs_and_equal_reference(tiny_model, caplog):
    rng = np.random.default_rng(0)
    weights = tiny.make_weights()

    def run_example(input_length, target_length):
        inputs, target = (rng.integers(3, 256, length).tolist() for length in (input_length, target_length))
        logits, _ = tiny_model.run_with_cache(inputs, target, names_filter="decoder_ln_final.hook_out")
        expected, _ = reference_t5.run_forward(weights, tiny.ONES, inputs, target, tiny.CONFIG)
        np.testing.assert_allclose(logits[0], expected, atol=1e-4)
        assert tiny_model.predict_top_k(inputs, target[:-1])["token_id"][0] == expected[-1].argmax()

    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        run_example(9, 2)
        assert "Compiling" in caplog.text
        caplog.clear()
        for lengths in [(1, 1), (8, 4), (16, 5), (17, 8), (25, 9), (32, 3), (33, 15), (49, 2), (64, 16)]:
            run_example(*lengths)
    assert "Compiling" not in caplog.text
