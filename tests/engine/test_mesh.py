"""Meshes of 8 virtual CPU devices give the results of one device. Each mesh needs its own process."""

import json
import os
import subprocess
import sys
import tempfile

import numpy as np
import pytest

import t5peek
from t5peek import studies
from t5peek.engine.activations import ActivationIndex, read_states
from t5peek.engine.candidate_search.search import find_best_candidates
from t5peek.engine.candidate_search.trie import Candidates
from t5peek.engine.training import Trainer
from t5peek.methods.activation_patching import Patcher
from t5peek.methods.importance.redundancy import compute_gram_matrices
from t5peek.methods.refit import apply_refit, refit_output_matrices
from t5peek.nn.sublayers import HEADS
from tests import tiny

pytestmark = pytest.mark.slow


def run_pruning_case(model):
    model = tiny.with_device_profile(model, decode_rows=2)
    examples = tiny.make_examples(19)
    answers = model.run([example._replace(target=()) for example in examples], max_answer_tokens=4).answers
    result = studies.prune(
        model, tiny.to_questions(examples), methods=["grad_avg", "attn", "norm"], max_pruned=0.2, max_answer_tokens=4
    )
    ids = np.arange(2, 62).reshape(5, 12)
    kernel = model.network.blocks["decoder"][0].cross_attention.q[...]
    return {
        "answers": answers.tolist(),
        "predictions": result.predictions["prediction"].tolist(),
        "pruned_round": result.heads["pruned_round"].fillna(-1).tolist(),
        "scores": result.heads["score"].tolist(),
        "log_probs": result.table["target_log_prob"].tolist(),
        "logits": np.asarray(model.logits(ids, ids[:, :4], mask=tiny.make_head_mask())).tolist(),
        "heads_per_device": kernel.addressable_shards[0].data.shape[0],
        "mesh": list(model.mesh.devices.shape),
    }


def run_compact_case(model):
    """Runs the other operations, on a compact model whose widths the mesh does not divide."""
    examples = tiny.make_examples(9, longest_input=7, longest_target=3)
    heads, neurons = t5peek.HeadMask.ones(tiny.CONFIG), t5peek.NeuronMask.ones(tiny.CONFIG)
    for factors in (heads.factors | neurons.factors).values():  # one width for all layers, which compiles less
        factors[:] = np.random.default_rng(0).permuted(factors * (np.arange(factors.shape[1]) % 8 < 2), axis=1)
    heads.cross[1] = 0
    columns = refit_output_matrices(model, examples, heads, ridge=0.1, refit_feed_forward=True)
    with tempfile.TemporaryDirectory() as directory:
        t5peek.save(t5peek.compact(apply_refit(model, heads, columns), heads, neurons), directory)
        model = t5peek.load(directory, model_parallel=model.mesh.shape["model"])
    trainer = Trainer(model, learning_rate=0.01, dropout=0.1, seed=0)
    effects = Patcher(model, examples[0], range(1), sigma=3, draw_count=1, seed=0).compute_exact_effects(1)
    noise = [t5peek.Noise.at(t5peek.Site("encoder", 1, "v"), sigma=1)]
    options = {"type_shuffle": False, "type_agreement": False, "max_answer_tokens": 2}
    maps = studies.gradients(model, tiny.to_questions(examples), **options).table
    candidates = Candidates([[5], [6, 7], [6], [9]], [255], [254, 1])
    index = ActivationIndex(t5peek.Site("decoder_ff", 0, "after"), np.arange(9), np.ones(9, int))
    return {
        "best_candidates": find_best_candidates(model, [example.inputs for example in examples], candidates).tolist(),
        "states": read_states(model, examples, [index], [[]], "")[0][0].tolist(),
        "gram": compute_gram_matrices(model, HEADS, examples)["decoder/0/cross_attention/o"][:8, :8].tolist(),
        "noisy_log_probs": model.run(examples, interventions=noise).log_probs.tolist(),
        "gradients": maps[["gradient", "scaled"]].to_numpy().tolist(),
        "losses": [trainer.take_step(examples) for _ in range(2)],
        "effects": np.concatenate([gains.ravel() for gains in effects.values()]).tolist(),
        **run_exploration_case(model, examples),
    }


def run_exploration_case(model, examples):
    rows = list(zip(*examples, strict=True))
    head, pattern = t5peek.Site("encoder", 1, "head"), t5peek.Site("encoder", 1, "pattern")
    _, cache = model.run_with_cache(*rows, names_filter=[head, pattern])
    interventions = [
        t5peek.ActivationPatch.at(pattern, cache[pattern][:1, :, :1, : len(rows[0][0])] ** 2, positions=0),
        t5peek.ResampleAblation.at(head, cache, positions=-1),
        t5peek.MeanAblation.at(head, cache, positions=1),
    ]
    fwd_hooks = [("encoder_ln_final.hook_scale", lambda value, hook: np.asarray(value) * 2)]
    return {
        "patterns": cache[pattern].tolist(),
        "hooked_logits": model.run_with_hooks(*examples[0], fwd_hooks, interventions=interventions).tolist(),
    }


def run_on_mesh(run_case, directory, model_parallel):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    command = [sys.executable, "-m", "tests.engine.test_mesh", run_case.__name__, str(directory), str(model_parallel)]
    return json.loads(subprocess.check_output(command, env=environment, cwd=tiny.REPOSITORY))


@pytest.mark.exhaustive
def test_mesh_refits_saves_trains_and_traces_like_one_device(tiny_directory, tiny_model):
    actual = run_on_mesh(run_compact_case, tiny_directory, 4)
    for name, expected in run_compact_case(tiny_model).items():
        np.testing.assert_allclose(actual[name], expected, rtol=2e-3, atol=1e-4, err_msg=name)


@pytest.fixture(scope="module")
def expected(tiny_model):
    return run_pruning_case(tiny_model)


@pytest.mark.parametrize("model_parallel", [4, *(pytest.param(size, marks=pytest.mark.exhaustive) for size in (1, 8))])
def test_mesh_prunes_like_one_device(tiny_directory, expected, model_parallel):
    actual = run_on_mesh(run_pruning_case, tiny_directory, model_parallel)
    assert actual["mesh"] == [8 // model_parallel, model_parallel]
    assert actual["heads_per_device"] == 8 // model_parallel
    for name in ("answers", "predictions", "pruned_round"):
        assert actual[name] == expected[name]
    for name in ("scores", "log_probs", "logits"):
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
    _, case_name, model_directory, model_axis_size = sys.argv
    print(json.dumps(globals()[case_name](t5peek.load(model_directory, model_parallel=int(model_axis_size)))))
