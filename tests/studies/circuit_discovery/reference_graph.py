"""T5 for one example as a graph in float64, in which every input is an explicit sum over its edges."""

import math

import numpy as np

from tests.reference_t5 import get_bucket


def run_graph(weights, config, inputs, target, carry=lambda source, destination, value: value, embeddings=None):
    """Returns the log-probability of `target`, and each node's output by name.

    `carry` returns what an edge carries, given its source's output. `embeddings` replaces those of `inputs`. If
    `weights` has `encoder/stream_factor`, each of the encoder's feed-forward nodes scales the stream that leaves it.
    """
    weights = {name: np.asarray(value, np.float64) for name, value in weights.items()}
    outputs = {"encoder": {}, "decoder": {}}

    def sum_edges(stack, destination):
        return sum(carry(source, destination, value) for source, value in outputs[stack].items())

    def read_input(stack, destination, norm):
        x = sum_edges(stack, destination)
        return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + config.norm_epsilon) * weights[norm]

    def run_head(stack, kind, layer, head):
        name = f"{kind}.{layer}.{head}"
        prefix = f"{stack}/{layer}/{'cross' if kind == 'cross' else 'self'}_attention/"
        source_stack, source_norm = ("encoder", "encoder/final_norm") if kind == "cross" else (stack, prefix + "norm")
        q = read_input(stack, f"{name}.q", prefix + "norm") @ weights[prefix + "q"][head].T
        k, v = (read_input(source_stack, f"{name}.{m}", source_norm) @ weights[prefix + m][head].T for m in "kv")
        logits = q @ k.T
        if kind != "cross":
            positions = range(len(q))
            buckets = [[get_bucket(key - query, config, kind == "decoder") for key in positions] for query in positions]
            logits += weights[f"{stack}/0/position_bias"][head][np.array(buckets)]
        pattern = np.exp(logits - logits.max(axis=-1, keepdims=True)) * (np.tri(len(q)) if kind == "decoder" else 1)
        return pattern / pattern.sum(axis=-1, keepdims=True) @ v @ weights[prefix + "o"][:, head].T

    def run_feed_forward(stack, layer):
        prefix = f"{stack}/{layer}/feed_forward/"
        x = read_input(stack, f"{stack}_ff.{layer}", prefix + "norm")
        h = x @ weights[prefix + "wi"].T
        if not config.gated:
            return np.maximum(h, 0) @ weights[prefix + "wo"].T
        gelu = h / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))
        return gelu * (x @ weights[prefix + "wi_linear"].T) @ weights[prefix + "wo"].T

    outputs["encoder"]["encoder_embedding"] = weights["embedding"][inputs] if embeddings is None else embeddings
    outputs["decoder"]["decoder_embedding"] = weights["embedding"][[0, *target[:-1]]]
    for stack, kinds in (("encoder", ["encoder"]), ("decoder", ["decoder", "cross"])):
        for layer in range(config.get_layer_count(stack)):
            for kind in kinds:
                heads = range(config.num_heads)
                outputs[stack] |= {f"{kind}.{layer}.{head}": run_head(stack, kind, layer, head) for head in heads}
            stream = sum_edges(stack, f"{stack}_ff.{layer}")
            factor = weights.get(f"{stack}/stream_factor", 1)
            outputs[stack][f"{stack}_ff.{layer}"] = factor * run_feed_forward(stack, layer) + (factor - 1) * stream
    x = read_input("decoder", "logits", "decoder/final_norm")
    logits = x @ (weights["embedding"] / math.sqrt(config.d_model) if config.tied_output else weights["output"]).T
    log_prob = (logits[np.arange(len(target)), target] - np.log(np.exp(logits).sum(axis=-1))).sum()
    return log_prob, outputs["encoder"] | outputs["decoder"]


def record_runs(weights, config, pair, target, positions):
    """Returns the clean run's outputs, and the corrupted run's with the encoder's at `positions`."""
    clean = run_graph(weights, config, pair.clean, target)[1]
    corrupted = run_graph(weights, config, pair.corrupted, target)[1]
    return clean, {name: value[positions] if name.startswith("encoder") else value for name, value in corrupted.items()}


def compute_circuit_metric(weights, config, pair, positions, circuit):
    """Returns the metric of `pair` when only the (source, destination) edges in `circuit` are uncorrupted."""

    def compute_log_prob(target):
        _, corrupted = record_runs(weights, config, pair, target, positions)

        def carry(source, destination, value):
            return value if (source, destination) in circuit else corrupted[source]

        return run_graph(weights, config, pair.clean, target, carry)[0]

    return compute_log_prob(pair.answer) - compute_log_prob(pair.contrast)


def estimate_edge_score(weights, config, pair, positions, edge, step_count):
    """Returns the EAP-IG score of the (source, destination) `edge` on `pair`, by central differences."""
    epsilon = 1e-5

    def integrate_slope(target):
        clean, corrupted = record_runs(weights, config, pair, target, positions)
        start, end = corrupted["encoder_embedding"], clean["encoder_embedding"]

        def compute_log_prob(fraction, size):
            def carry(source, destination, value):
                return value + size * (clean[source] - corrupted[source]) if (source, destination) == edge else value

            return run_graph(weights, config, pair.clean, target, carry, start + fraction * (end - start))[0]

        fractions = (np.arange(step_count) + 0.5) / step_count
        return np.mean([compute_log_prob(x, epsilon) - compute_log_prob(x, -epsilon) for x in fractions]) / (
            2 * epsilon
        )

    return integrate_slope(pair.answer) - integrate_slope(pair.contrast)
