"""T5 for one example, written from its definition with no batching, packing, cache or hooks: the tests' reference."""

import math

import jax
import jax.numpy as jnp
import numpy as np


def get_bucket(offset, config, causal):
    buckets = config.position_buckets if causal else config.position_buckets // 2
    distance = max(-offset, 0) if causal else abs(offset)
    exact, base = buckets // 2, buckets if offset > 0 and not causal else 0
    if distance < exact:
        return base + distance
    growth = math.log2(distance / exact) / math.log2(config.position_max_distance / exact)
    return base + min(exact + int(growth * (buckets - exact)), buckets - 1)


def run_forward(weights, masks, inputs, target, config, xp=np, edit=lambda site, value: value, start_id=0):
    """Returns the logits, and each attention layer's z as [tokens, heads, d_kv]. `xp` is NumPy or jax.numpy.

    `edit` receives, and may replace, the values at some sites. `start_id` is the decoder's first input.
    """
    z = {"encoder": [], "decoder": [], "cross": []}

    def normalize(x, name):
        return x / xp.sqrt((x * x).mean(axis=-1, keepdims=True) + config.norm_epsilon) * weights[name]

    def attend(x, source, kind, layer):
        stack = "encoder" if kind == "encoder" else "decoder"
        prefix = f"{stack}/{layer}/{'cross' if kind == 'cross' else 'self'}_attention/"
        x = normalize(x, prefix + "norm")
        source = x if source is None else source
        q, k, v = (
            xp.einsum("td,hkd->htk", y, weights[prefix + w]) for y, w in ((x, "q"), (source, "k"), (source, "v"))
        )
        logits = q @ k.swapaxes(1, 2)
        if kind != "cross":
            positions = range(len(x))
            buckets = np.array(
                [[get_bucket(key - query, config, kind == "decoder") for key in positions] for query in positions]
            )
            logits = logits + weights[f"{stack}/0/position_bias"][:, buckets]
        alpha = xp.exp(logits - logits.max(axis=-1, keepdims=True))
        if kind == "decoder":
            alpha = alpha * np.tri(len(x), dtype=np.float32)
        heads = (alpha / alpha.sum(axis=-1, keepdims=True) @ v).swapaxes(0, 1) * masks[kind][layer][:, None]
        z[kind].append(heads := edit((kind, layer, "head"), heads))
        return edit((kind, layer, "output"), xp.einsum("thk,dhk->td", heads, weights[prefix + "o"]))

    def apply_feed_forward(x, stack, layer):
        prefix = f"{stack}/{layer}/feed_forward/"
        x = normalize(x, prefix + "norm")
        h = x @ weights[prefix + "wi"].T
        if config.gated:
            gelu = h / 2 * (1 + xp.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))
            hidden = gelu * (x @ weights[prefix + "wi_linear"].T)
        else:
            hidden = xp.maximum(h, 0)
        hidden = edit((f"{stack}_ff", layer, "hidden"), hidden)
        return edit((f"{stack}_ff", layer, "output"), hidden @ weights[prefix + "wo"].T)

    x = edit(("encoder_embedding", 0, "output"), weights["embedding"][np.array(inputs)])
    for layer in range(config.encoder_layers):
        x = x + attend(x, None, "encoder", layer)
        x = edit(("encoder_ff", layer, "after"), x + apply_feed_forward(x, "encoder", layer))
    encoded = normalize(x, "encoder/final_norm")
    x = weights["embedding"][np.array([start_id, *target[:-1]])]
    for layer in range(config.decoder_layers):
        x = x + attend(x, None, "decoder", layer)
        x = x + attend(x, encoded, "cross", layer)
        x = edit(("decoder_ff", layer, "after"), x + apply_feed_forward(x, "decoder", layer))
    x = normalize(x, "decoder/final_norm")
    return (
        x @ weights["embedding"].T / math.sqrt(config.d_model) if config.tied_output else x @ weights["output"].T
    ), z


def decode_greedily(weights, masks, inputs, config, max_tokens, special_ids=(0, 1, 0)):
    """Returns the answer, padded to `max_tokens`. `special_ids` is the padding, end and decoder start id."""
    pad_id, eos_id, start_id = special_ids[:3]
    answer = []
    while len(answer) < max_tokens and answer[-1:] != [eos_id]:
        logits, _ = run_forward(weights, masks, inputs, [*answer, 0], config, start_id=start_id)
        answer.append(int(logits[-1].argmax()))
    return answer + [pad_id] * (max_tokens - len(answer))


def compute_log_prob(weights, masks, inputs, target, config, **options):
    logits, _ = run_forward(weights, masks, inputs, target, config, **options)
    return (logits[np.arange(len(target)), target] - np.log(np.exp(logits).sum(axis=-1))).sum()


def compute_gradients(weights, masks, inputs, target, config):
    """Returns the gradients of the mean token cross-entropy, with respect to the weights and to the masks."""

    def compute_loss(weights, masks):
        logits, _ = run_forward(weights, masks, inputs, target, config, jnp)
        return -jax.nn.log_softmax(logits)[np.arange(len(target)), np.array(target)].mean()

    return jax.device_get(jax.jit(jax.grad(compute_loss, argnums=(0, 1)))(weights, masks))


def capture_states(weights, masks, inputs, target, config):
    """Returns the value at every site that `run_forward` can edit."""
    states = {}
    run_forward(weights, masks, inputs, target, config, edit=states.setdefault)
    return states


def score_candidates(weights, masks, inputs, candidates, config):
    """Returns the log-probability of each of `candidates`: its prefix, its tokens, and any of the stop ids."""
    scores = []
    for token_ids in candidates.token_ids:
        target = [*candidates.prefix_ids, *token_ids]
        logits, _ = run_forward(weights, masks, inputs, [*target, 0], config)
        log_probs = logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))
        stop_log_prob = np.log(np.exp(log_probs[-1, candidates.stop_ids]).sum())
        scores.append(log_probs[np.arange(len(target)), target].sum() + stop_log_prob)
    return np.array(scores)
