"""Scores and circuits against a float64 graph, and the properties that follow from their definitions."""

import dataclasses
import os
import pickle
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import t5peek
from t5peek import studies
from t5peek.common.input_warnings import InputWarning
from t5peek.methods.contrast_pairs import ContrastPair, align_tokens
from t5peek.nn.interventions import Scale
from t5peek.nn.sublayers import list_sublayers
from t5peek.studies.circuit_discovery.graph import Graph
from tests import reference_t5, tiny
from tests.studies.circuit_discovery import reference_graph
from tests.studies.circuit_discovery.cases import EQUAL_LENGTH_PAIRS, FAST_SETTINGS, PAIRS

T5_1_0 = dataclasses.replace(tiny.CONFIG, activation="relu", gated=False, tied_output=True, scaled_output=True)


def list_pairs(model, rows):
    """Returns each of `rows` as token ids, with the corrupted position of each clean token."""
    columns = ["question", "corrupted_question", "answer", "corrupted_answer"]
    pairs = [ContrastPair(*model.text.encode(list(texts))) for texts in rows[columns].to_numpy()]
    return [(pair, align_tokens(pair.corrupted, pair.clean).positions) for pair in pairs]


def get_curve(result, method="edges", column="faithfulness"):
    return result.faithfulness[result.faithfulness["method"] == method].set_index("edge_fraction")[column]


def get_scores(result):
    return result.edges.set_index(["source", "destination"])["score"].sort_index()


def make_modified_model(model):
    """Returns a compact T5 1.0 with interventions, and the weights with which the reference computes the same."""
    # Three heads in each sublayer, which the devices pad to four; and two sublayers without any unit.
    heads, neurons = t5peek.HeadMask.ones(tiny.CONFIG), t5peek.NeuronMask.ones(tiny.CONFIG)
    for factors in heads.factors.values():
        factors[:] = np.random.default_rng(0).permuted(factors * (np.arange(8) < 3), axis=1)
    heads.cross[0] = 0
    neurons.decoder_ff[0] = 0
    weights = tiny.make_weights(T5_1_0)
    compact = t5peek.compact(tiny.with_weights(model, weights, T5_1_0), heads, neurons)

    mask = t5peek.HeadMask.ones(tiny.CONFIG)
    mask.cross[:, ::2] = 0.5
    for sublayer_id in list_sublayers(T5_1_0):
        factors = (heads * neurons * mask).factors[sublayer_id.sublayer.name][sublayer_id.layer]
        matrix = weights[sublayer_id.output_matrix]
        weights[sublayer_id.output_matrix] = matrix * factors.reshape(-1, *[1] * (matrix.ndim - 2))
    interventions = [(t5peek.Site("encoder_ff", layer, "after"), Scale(np.float32(-0.5))) for layer in (0, 1)]
    weights["encoder/stream_factor"] = -0.5
    for layer in (1, 2):
        interventions.append((t5peek.Site("cross", layer, "v"), Scale(np.full(8, -2, np.float32))))
        weights[f"decoder/{layer}/cross_attention/v"] = -2 * weights[f"decoder/{layer}/cross_attention/v"]
    return compact.intervene(mask=mask, interventions=interventions), weights


@pytest.fixture(scope="module", params=["plain", pytest.param("modified, on a mesh", marks=pytest.mark.slow)])
def case(request, tiny_model, tiny_directory):
    if request.param == "plain":
        return tiny_model, tiny.make_weights(), studies.find_circuit(tiny_model, PAIRS, **FAST_SETTINGS)
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "6"}
    command = [sys.executable, "-m", "tests.studies.circuit_discovery.test_study", str(tiny_directory)]
    result = pickle.loads(subprocess.check_output(command, env=environment, cwd=tiny.REPOSITORY))
    return *make_modified_model(tiny_model), result


def test_reference_graph_equals_reference_network():
    inputs, target = tiny.make_examples(1)[0]
    expected = reference_t5.compute_log_prob(tiny.make_weights(), tiny.ONES, inputs, target, tiny.CONFIG)
    assert reference_graph.run_graph(tiny.make_weights(), tiny.CONFIG, inputs, target)[0] == pytest.approx(expected)


def test_graph_has_exactly_the_edges_of_the_reference(case):
    model, weights, result = case
    edges = set()

    def record_edge(source, destination, value):
        edges.add((source, destination))
        return value

    _, outputs = reference_graph.run_graph(weights, model.config, [5, 1], [1], record_edge)
    nodes = {"logits", *(name for name, value in outputs.items() if value.any())}  # a pruned node's output is zero
    expected = [edge for edge in edges if {edge[0], re.sub(r"\.[qkv]$", "", edge[1])} <= nodes]
    assert set(result.nodes["node"]) == nodes
    assert get_scores(result).index.tolist() == sorted(expected)


def test_scores_equal_finite_differences(case):
    model, weights, result = case
    pairs = list_pairs(model, result.pairs[~result.pairs["held_out"]])
    assert any(len(pair.clean) != len(pair.corrupted) for pair, _ in pairs)
    rows = result.edges.set_index(["source", "destination"])
    # The strongest edge into each kind of input.
    plain_kinds = [r"encoder\..*q", r"cross.*k", r"decoder\..*v", r"cross.*q"]
    for kind in [r"cross.*v", r"encoder_ff.*", "logits"] if model.standing_interventions else plain_kinds:
        edge = next(edge for edge in rows.index if re.fullmatch(kind, edge[1]))
        expected = [reference_graph.estimate_edge_score(weights, model.config, *pair, edge, 2) for pair in pairs]
        assert abs(np.mean(expected)) > 1e-4
        assert rows.loc[edge, "score"] == pytest.approx(np.mean(expected), rel=2e-3), edge
        assert rows.loc[edge, "score_deviation"] == pytest.approx(np.std(expected), rel=2e-3), edge


def test_circuit_metric_equals_the_reference(case):
    model, weights, result = case
    rows = result.pairs[result.pairs["held_out"]]
    circuit = set(result.edges.query("in_circuit")[["source", "destination"]].itertuples(index=False, name=None))
    pairs = list_pairs(model, rows)
    expected = np.mean(
        [reference_graph.compute_circuit_metric(weights, model.config, *pair, circuit) for pair in pairs]
    )
    assert get_curve(result, column="edges")[0.2] == len(circuit)
    assert get_curve(result, column="metric")[0.2] == pytest.approx(expected, abs=1e-4)
    clean, corrupted = rows["clean_metric"].mean(), rows["corrupted_metric"].mean()
    assert get_curve(result)[0.2] == pytest.approx((expected - corrupted) / (clean - corrupted), abs=1e-3)


def test_full_circuit_is_the_model_and_empty_circuit_is_the_corrupted_run(case):
    model, weights, result = case

    def compute_metric(inputs, pair):
        answer, contrast = (reference_graph.run_graph(weights, model.config, inputs, ids)[0] for ids in pair.targets)
        return answer - contrast

    pairs = [pair for pair, _ in list_pairs(model, result.pairs)]
    expected = np.array([[compute_metric(pair.corrupted, pair), compute_metric(pair.clean, pair)] for pair in pairs])
    np.testing.assert_allclose(result.pairs[["corrupted_metric", "clean_metric"]], expected, atol=1e-4)
    for method in ("edges", "nodes", "random"):
        actual = get_curve(result, method, "metric")[[0, 1]]
        np.testing.assert_allclose(actual, expected[result.pairs["held_out"]].mean(axis=0), atol=1e-4)
        np.testing.assert_allclose(get_curve(result, method)[[0, 1]], [0, 1], atol=1e-3)


def make_planted_weights(text):
    """One path copies a feature of "the" and "of" to the logits of "is" and "in". All other weights are weak noise."""
    weights = {name: value if name.endswith("norm") else 0.02 * value for name, value in tiny.make_weights().items()}
    (the,), (of,), (is_,), (in_,) = text.required_tokenizer.encode_content(["the", "of", "is", "in"])
    weights["embedding"][:, 0] = 5  # a constant, which opens the gates
    weights["embedding"][[the, of], 1] = 2, -2
    for prefix, head, read, write, gain in (
        ("encoder/0/self_attention", 3, 1, 2, 8),
        ("encoder/0/self_attention", 6, 1, 9, 8),  # a decoy: its output differs as much, and nothing reads it
        ("decoder/1/cross_attention", 5, 3, 4, 1),
    ):
        weights[f"{prefix}/v"][head, 0, read] = 1
        weights[f"{prefix}/o"][write, head, 0] = gain
    for prefix, read, write in (("encoder/1/feed_forward", 2, 3), ("decoder/2/feed_forward", 4, 5)):
        weights[f"{prefix}/wi"][0, 0] = 1
        weights[f"{prefix}/wi_linear"][0, read] = 1
        weights[f"{prefix}/wo"][write, 0] = 0.2
    weights["output"][[is_, in_], 5] = 2, -2
    return weights


def test_planted_circuit_is_found(tiny_model):
    expected = {
        ("encoder_embedding", "encoder.0.3.v"),
        ("encoder.0.3", "encoder_ff.1"),
        ("encoder_ff.1", "cross.1.5.v"),
        ("cross.1.5", "decoder_ff.2"),
        ("decoder_ff.2", "logits"),
    }
    model = tiny.with_weights(tiny_model, make_planted_weights(tiny_model.text))
    edge_count = Graph(model.config, {}).edge_count
    fractions = {"circuit_fraction": 5 / edge_count, "edge_fractions": [4 / edge_count, 0.01], "random_seeds": 2}
    result = studies.find_circuit(model, EQUAL_LENGTH_PAIRS, **FAST_SETTINGS | fractions)
    assert (
        set(result.edges.query("in_circuit")[["source", "destination"]].itertuples(index=False, name=None)) == expected
    )
    assert get_curve(result)[5 / edge_count] == pytest.approx(1, abs=0.05)
    assert get_curve(result)[4 / edge_count] == pytest.approx(0, abs=0.05)
    assert get_curve(result, "nodes")[0.01] == pytest.approx(1, abs=0.05)
    assert get_curve(result, "random")[0.01] == pytest.approx(0, abs=0.05)
    assert result.nodes[["edges_in", "edges_out"]].sum().tolist() == [5, 5]
    labels = {text.get_text() for text in result.plot_circuit(1).panels["main"].texts}
    assert labels >= {"encoder_embedding", "encoder.0.3", "encoder_ff.1", "cross.1.5", "decoder_ff.2", "logits"}


def test_scores_of_the_embedding_add_up_to_the_metric_gap(tiny_model):
    result = studies.find_circuit(tiny_model, EQUAL_LENGTH_PAIRS, **FAST_SETTINGS | {"integration_steps": 32})
    rows = result.pairs[~result.pairs["held_out"]]
    gap = (rows["clean_metric"] - rows["corrupted_metric"]).mean()
    assert get_scores(result)["encoder_embedding"].sum() == pytest.approx(gap, rel=0.02)


@pytest.mark.parametrize(
    "site", [("cross", 1, "output"), ("encoder_ff", 0, "residual"), ("encoder_final", 0, "output")], ids=str
)
def test_intervention_that_spans_nodes_is_rejected(tiny_model, site):
    with pytest.raises(t5peek.UserError, match="is not within one node"):
        studies.find_circuit(tiny_model, PAIRS, interventions=(t5peek.Site(*site), Scale(np.float32(2))))


def test_result_depends_on_neither_order_nor_batches_nor_steps(tiny_model, monkeypatch):
    settings = FAST_SETTINGS | {"held_out_fraction": 0}
    # One step of two batches, and then two steps.
    expected = studies.find_circuit(tiny.with_device_profile(tiny_model, batch_tokens=90), PAIRS, **settings)
    monkeypatch.setattr("t5peek.studies.circuit_discovery.pair_batches.PAIRS_PER_STEP", 4)
    actual = studies.find_circuit(tiny_model, PAIRS[::-1], **settings)
    np.testing.assert_allclose(get_scores(actual), get_scores(expected), atol=1e-5)
    pd.testing.assert_frame_equal(actual.faithfulness, expected.faithfulness, atol=1e-3)
    assert "on the 8 pairs that scored the edges" in actual.finding


def test_model_that_ignores_the_question_has_no_faithfulness(tiny_model):
    weights = {name: value * ("cross_attention/o" not in name) for name, value in tiny.make_weights().items()}
    result = studies.find_circuit(tiny.with_weights(tiny_model, weights), PAIRS, **FAST_SETTINGS)
    assert result.faithfulness["faithfulness"].isna().all()
    assert result.finding.startswith("There is no behaviour to explain")


def test_coarse_integration_is_reported(tiny_model):
    weights = make_planted_weights(tiny_model.text)
    weights["decoder/2/feed_forward/wo"][5, 0] = 20  # the final norm saturates, so the slope peaks at the midpoint
    with pytest.warns(InputWarning, match="Raise integration_steps"):
        studies.find_circuit(
            tiny.with_weights(tiny_model, weights), EQUAL_LENGTH_PAIRS, **FAST_SETTINGS | {"integration_steps": 1}
        )


def test_pair_that_does_not_fit_the_device_is_rejected(tiny_model):
    # Enough for an ordinary backward pass, without a gradient for each edge's destination.
    memory = tiny_model.memory_planner.estimate_required_bytes(72, gradients=True)
    model = tiny.with_device_profile(tiny_model, memory=memory)
    with pytest.raises(t5peek.UserError, match=r"item 9 of the list: scoring 3,277 edges .* Shorten the pair"):
        studies.find_circuit(model, [*PAIRS, ("the " * 63, "is", "of " * 63, "in")])


if __name__ == "__main__":  # three groups, of which one has two pairs and the others an empty slot
    mesh_model, _ = make_modified_model(t5peek.load(sys.argv[1], model_parallel=2))
    pickle.dump(studies.find_circuit(mesh_model, PAIRS, **FAST_SETTINGS), sys.stdout.buffer)
