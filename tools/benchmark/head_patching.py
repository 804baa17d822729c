"""Times a sweep that patches every head, in t5peek, transformers and TransformerLens, and compares the results.

    python tools/benchmark/head_patching.py --model=google/flan-t5-base --lens_python=PYTHON

Each implementation runs in its own process. PyTorch is timed at several batch sizes, and its fastest counts.
`hooks` runs the entire model on a batch of copies, each with one head patched. `hooks_cached` also passes the corrupted
run's encoder output, keys and values when the patched heads are in the decoder.
`transformer_lens` batches as `hooks` does.
"""

import argparse
import functools
import itertools
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

sys.path.append(str(Path(__file__).resolve().parents[2]))  # t5peek need not be installed

ATTENTION_MODULES = {  # by t5peek's name for the sublayer
    "encoder": "encoder.block.{}.layer.0.SelfAttention",
    "decoder": "decoder.block.{}.layer.0.SelfAttention",
    "cross": "decoder.block.{}.layer.1.EncDecAttention",
}
LENS_HOOKS = {
    "encoder": "encoder_blocks.{}.attn.hook_z",
    "decoder": "decoder_blocks.{}.self_attn.hook_z",
    "cross": "decoder_blocks.{}.cross_attn.hook_z",
}
IMPLEMENTATIONS = ("t5peek", "hooks", "hooks_cached", "transformer_lens")
TOLERANCE = 1e-3  # in nats


def list_heads(encoder_layers, decoder_layers, head_count):
    """Returns the sublayer, layer and index of every head."""
    return [
        (sublayer, layer, head)
        for sublayer in ATTENTION_MODULES
        for layer in range(encoder_layers if sublayer == "encoder" else decoder_layers)
        for head in range(head_count)
    ]


def sweep_with_hooks(model, clean, corrupted, target, batch_size, *, reuses_encoder):
    """Returns the log-probability of `target` on `corrupted`, with each head in turn taken from the run on `clean`."""
    import torch
    from transformers.cache_utils import DynamicCache, EncoderDecoderCache

    config = model.config
    heads = list_heads(config.num_layers, config.num_decoder_layers, config.num_heads)
    projections = {head[:2]: model.get_submodule(ATTENTION_MODULES[head[0]].format(head[1])).o for head in heads}
    target_ids = torch.tensor([target])
    decoder_ids = model._shift_right(target_ids)
    clean_values = {}

    def run_with_hooks(hooks, **inputs):
        handles = [projections[key].register_forward_pre_hook(hook) for key, hook in hooks]
        outputs = model(**inputs)
        for handle in handles:
            handle.remove()
        return outputs

    def record_heads(key, _, inputs):
        clean_values[key] = inputs[0][0]

    def patch_head(row, head, _, inputs):
        features = slice(head[2] * config.d_kv, (head[2] + 1) * config.d_kv)
        inputs[0][row, :, features] = clean_values[head[:2]][:, features]

    def build_inputs(row_count, is_decoder):
        inputs = {"decoder_input_ids": decoder_ids.expand(row_count, -1)}
        if not (reuses_encoder and is_decoder):
            return inputs | {"input_ids": torch.tensor([corrupted] * row_count), "use_cache": False}
        cross_cache = DynamicCache()
        for index, layer in enumerate(baseline.past_key_values.cross_attention_cache.layers):
            cross_cache.update(
                layer.keys.expand(row_count, -1, -1, -1), layer.values.expand(row_count, -1, -1, -1), index
            )
        states = baseline.encoder_last_hidden_state.expand(row_count, -1, -1)
        cache = EncoderDecoderCache(DynamicCache(), cross_cache)
        return inputs | {"encoder_outputs": (states,), "past_key_values": cache, "use_cache": True}

    log_probs = []
    with torch.inference_mode():
        recorders = [(key, functools.partial(record_heads, key)) for key in projections]
        run_with_hooks(recorders, input_ids=torch.tensor([clean]), decoder_input_ids=decoder_ids)
        baseline = model(input_ids=torch.tensor([corrupted]), decoder_input_ids=decoder_ids, use_cache=True)
        for is_decoder, members in itertools.groupby(heads, key=lambda head: head[0] != "encoder"):
            for batch in itertools.batched(members, batch_size):
                hooks = [(head[:2], functools.partial(patch_head, row, head)) for row, head in enumerate(batch)]
                logits = run_with_hooks(hooks, **build_inputs(len(batch), is_decoder)).logits
                log_probs += logits.log_softmax(-1)[:, range(len(target)), target].sum(-1).tolist()
    return log_probs


def sweep_with_transformer_lens(model, clean, corrupted, target, batch_size):
    """Returns the same as `sweep_with_hooks`."""
    import torch

    heads = list_heads(len(model.encoder_blocks), len(model.decoder_blocks), model.cfg.n_heads)
    names = {head[:2]: LENS_HOOKS[head[0]].format(head[1]) for head in heads}
    decoder_ids = torch.tensor([[0, *target[:-1]]])

    def patch_head(row, head, value, hook):
        value[row, :, head[2]] = cache[hook.name][0, :, head[2]]
        return value

    log_probs = []
    with torch.inference_mode():
        options = {"decoder_input_ids": decoder_ids, "names_filter": list(names.values())}
        _, cache = model.run_with_cache(torch.tensor([clean]), **options)
        for batch in itertools.batched(heads, batch_size):
            hooks = [(names[head[:2]], functools.partial(patch_head, row, head)) for row, head in enumerate(batch)]
            options = {"decoder_input_ids": decoder_ids.expand(len(batch), -1), "use_cache": False}
            logits = model.run_with_hooks(torch.tensor([corrupted] * len(batch)), fwd_hooks=hooks, **options)
            log_probs += logits.log_softmax(-1)[:, range(len(target)), target].sum(-1).tolist()
    return log_probs


def sweep_with_t5peek(model, clean, corrupted, target):
    """Returns the same as `sweep_with_hooks`."""
    import t5peek

    metrics = t5peek.patch_heads(model, clean, corrupted, target).set_index(["sublayer", "layer", "head"])["metric"]
    heads = list_heads(model.config.encoder_layers, model.config.decoder_layers, model.config.num_heads)
    return metrics[heads].tolist()


def time_sweep(sweep):
    """Returns the wall and CPU seconds of `sweep`, and its result."""
    start = time.perf_counter()
    cpu_start = time.process_time()
    log_probs = sweep()
    return {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": time.process_time() - cpu_start,
        "log_probs": log_probs,
    }


def run_worker(arguments):
    """Returns the fastest timing of the implementation `arguments.worker`."""
    texts = [arguments.question, arguments.corrupted_question, arguments.answer]
    if arguments.worker == "t5peek":
        import t5peek

        model = t5peek.load(arguments.model)
        token_ids = model.text.encode(texts)
        sweeps = [functools.partial(sweep_with_t5peek, model, *token_ids)]
        sweeps[0]()  # compiles
    else:
        import transformers

        token_ids = transformers.AutoTokenizer.from_pretrained(arguments.model)(texts).input_ids
        if arguments.worker == "transformer_lens":
            from transformer_lens.model_bridge import TransformerBridge

            model = TransformerBridge.boot_transformers(arguments.model, device="cpu")
            sweep = sweep_with_transformer_lens
        else:
            model = transformers.T5ForConditionalGeneration.from_pretrained(arguments.model).eval()
            sweep = functools.partial(sweep_with_hooks, reuses_encoder=arguments.worker == "hooks_cached")
        sweeps = [functools.partial(sweep, model, *token_ids, batch_size) for batch_size in arguments.batch_sizes]
    if len(token_ids[0]) != len(token_ids[1]):
        sys.exit("--question and --corrupted_question must have the same number of tokens.")
    return min(map(time_sweep, sweeps * arguments.repeat_count), key=lambda timing: timing["seconds"])


def main():
    """Prints each implementation's time, and its largest difference from t5peek's log-probabilities."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="google/flan-t5-base")
    parser.add_argument("--question", default="What is the capital of Germany?")
    parser.add_argument("--corrupted_question", default="What is the capital of France?")
    parser.add_argument("--answer", default="Berlin")
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[48, 144])
    parser.add_argument("--repeat_count", type=int, default=2)
    parser.add_argument("--lens_python", help="a Python that has transformer-lens; without it, that row is omitted")
    parser.add_argument("--worker", choices=IMPLEMENTATIONS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        print(json.dumps(run_worker(arguments)))
        return
    timings = {}
    pythons = dict.fromkeys(IMPLEMENTATIONS, sys.executable) | {"transformer_lens": arguments.lens_python}
    for name in filter(pythons.get, pythons):
        command = [pythons[name], __file__, *sys.argv[1:], f"--worker={name}"]
        timing = timings[name] = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        difference = np.abs(np.subtract(timing["log_probs"], timings["t5peek"]["log_probs"])).max()
        print(
            f"{name}: {timing['seconds']:.2f} s ({timing['cpu_seconds']:.2f} CPU s), "
            f"{timing['seconds'] / timings['t5peek']['seconds']:.2f} times t5peek's; differs by {difference:.1e}",
            flush=True,
        )
        if not difference <= TOLERANCE:
            sys.exit(f"The log-probabilities of {name} differ from t5peek's by more than {TOLERANCE}.")


if __name__ == "__main__":
    main()
