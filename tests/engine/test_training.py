import dataclasses

import numpy as np
import pytest

import t5peek
from t5peek import Site
from t5peek.engine.activations import capture_activations
from t5peek.engine.memory import MemoryPlanner
from t5peek.engine.training import Trainer
from t5peek.nn.interventions import Dropout, derive_site_seed
from tests import reference_t5, tiny

EXAMPLES = tiny.make_examples(3)


def test_gradient_is_of_mean_token_loss_in_one_batch_or_several(tiny_model, monkeypatch):
    def compute_loss_and_gradients(dropout):
        return Trainer(tiny_model, learning_rate=0, dropout=dropout, seed=0).compute_loss_and_gradients(EXAMPLES)

    weights, lengths = tiny.make_weights(), [len(example.target) for example in EXAMPLES]
    by_example = [reference_t5.compute_gradients(weights, tiny.ONES, *example, tiny.CONFIG)[0] for example in EXAMPLES]
    log_probs = [reference_t5.compute_log_prob(weights, tiny.ONES, *example, tiny.CONFIG) for example in EXAMPLES]
    expected_loss = -sum(log_probs) / sum(lengths)
    dropout_losses = []
    for budget in (10_000, 20):
        monkeypatch.setattr(MemoryPlanner, "count_fitting_tokens", lambda *_, budget=budget, **__: budget)
        loss, gradients = compute_loss_and_gradients(dropout=0)
        assert loss == pytest.approx(expected_loss, rel=1e-5)
        for name in weights:
            expected = np.average([gradient[name] for gradient in by_example], axis=0, weights=lengths)
            np.testing.assert_allclose(gradients[name], expected, atol=1e-5, err_msg=name)
        dropout_losses.append(compute_loss_and_gradients(dropout=0.1)[0])
    assert dropout_losses[0] == pytest.approx(dropout_losses[1], rel=1e-5) != expected_loss


def test_step_is_adafactor_on_matrix_with_folded_heads(tiny_model):
    config = dataclasses.replace(tiny.CONFIG, d_model=128, d_kv=20, encoder_layers=1, decoder_layers=1)
    mask = t5peek.HeadMask.ones(config)
    mask.cross[0, 3] = 0  # seven heads, padded to eight
    model = t5peek.compact(tiny.with_weights(tiny_model, tiny.make_weights(config), config), mask)
    trainer = Trainer(model, learning_rate=0.01, dropout=0, seed=0)
    gradients = trainer.compute_loss_and_gradients(EXAMPLES)[1]
    trainer.take_step(EXAMPLES)
    for name, fold_heads in {
        "encoder/0/self_attention/o": lambda padded: padded.reshape(128, 160),
        "decoder/0/cross_attention/q": lambda padded: padded[:7].reshape(140, 128),
    }.items():
        old, gradient, new = (
            fold_heads(np.array(arrays[name], float)) for arrays in (model.weights, gradients, trainer.model.weights)
        )
        # Shazeer and Stern (2018), at the first step: rank-one second moments, clipping, and the weights' own scale.
        squares = gradient**2
        update = gradient / np.sqrt(np.outer(squares.mean(axis=1), squares.mean(axis=0)) / squares.mean())
        update /= max(1, np.sqrt(np.mean(update**2)))
        np.testing.assert_allclose(new - old, -0.01 * np.sqrt(np.mean(old**2)) * update, atol=1e-6)
    assert not np.any(trainer.model.weights["decoder/0/cross_attention/q"][7])


def test_dropout_is_shared_by_positions_and_redrawn_at_each_step(tiny_model):
    site, batch = Site("encoder_ff", 0, "hidden"), next(tiny_model.iterate_batches(tiny.make_examples(30)))

    def capture_hidden(interventions):
        _, activations = capture_activations(
            lambda schedule: tiny_model.network.encode(batch.inputs, schedule), tiny.CONFIG, [site], interventions
        )
        return np.asarray(activations[site])[batch.indices >= 0][:, :2]

    def compute_factors(step):
        seed = derive_site_seed(site, 0, step)
        dropout = Dropout.draw_mask(batch.inputs.layout, tiny.CONFIG.d_ff, rate=0.25, seed=seed)
        return np.round(capture_hidden([(site, dropout)]) / capture_hidden([]), 4)

    first = compute_factors(0)
    np.testing.assert_allclose(np.unique(first), [0, 4 / 3], atol=1e-4)
    np.testing.assert_array_equal(first[:, 0], first[:, 1])
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.04)
    assert (first != compute_factors(1)).mean() == pytest.approx(2 * 0.25 * 0.75, abs=0.05)


def test_bfloat16_training_accumulates_small_steps_in_float32(tiny_directory, tmp_path):
    model = t5peek.load(tiny_directory, dtype="bfloat16")
    trainer = Trainer(model, learning_rate=1e-5, dropout=0, seed=0)
    trainer.take_step(EXAMPLES)
    trainer.save_checkpoint(tmp_path)
    change = np.abs(t5peek.load(tmp_path).weights["output"] - model.weights["output"].astype(np.float32))
    assert trainer.model.weights["output"].dtype == "bfloat16" and 0 < np.median(change) < 1e-5
