"""Times a warm `run_with_cache` beside PyTorch hooks on transformers and TransformerLens, and compares their values.

    python tools/benchmark/exploration.py --peer_python=PYTHON --lens_python=PYTHON

Each tool runs in its own process, on the same token ids. docs/speed.md has the current figures.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from harness import time_process

REPOSITORY = Path(__file__).resolve().parents[2]
TOLERANCE = 1e-3  # as a fraction of an activation's largest magnitude


def pad_rows(rows):
    """Returns `rows` as an array padded with zeros."""
    return np.array([row + [0] * (max(map(len, rows)) - len(row)) for row in rows])


def prepare_t5peek(model_name):
    """Returns a function from rows of input and target ids to the logits and the last cross-attention pattern."""
    import t5peek

    model = t5peek.load(model_name)

    def run(inputs, targets):
        logits, cache = model.run_with_cache(inputs, targets)
        # The cache unpacks an activation on first access. The peers compute neither results nor separate scores.
        activations = {site: cache[site] for site in cache if site.name not in ("result", "scores")}
        return logits, activations[t5peek.Site("cross", model.config.decoder_layers - 1, "pattern")]

    return run


def build_torch_arguments(inputs, targets):
    """Returns the input ids, and the other keyword arguments of a teacher-forced pass."""
    import torch

    input_ids = torch.tensor(pad_rows(inputs))
    decoder_ids = torch.tensor(pad_rows([[0, *target[:-1]] for target in targets]))
    return input_ids, {"attention_mask": (input_ids != 0).long(), "decoder_input_ids": decoder_ids}


def prepare_transformers(model_name):
    """As `prepare_t5peek`. Hooks keep references to the input and output of every projection and norm."""
    import torch
    import transformers

    model = transformers.T5ForConditionalGeneration.from_pretrained(model_name, attn_implementation="eager").eval()
    cache = {}
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) or type(module).__name__ == "T5LayerNorm":
            module.register_forward_hook(lambda module, inputs, output: cache.update({module: (inputs[0], output)}))

    @torch.inference_mode()
    def run(inputs, targets):
        input_ids, arguments = build_torch_arguments(inputs, targets)
        output = model(input_ids, **arguments, output_attentions=True, use_cache=False)
        cache.clear()
        return output.logits.numpy(), output.cross_attentions[-1].numpy()

    return run


def prepare_transformer_lens(model_name):
    """As `prepare_t5peek`."""
    import torch
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(model_name, device="cpu")
    pattern_name = f"decoder_blocks.{len(model.decoder_blocks) - 1}.cross_attn.hook_pattern"

    @torch.inference_mode()
    def run(inputs, targets):
        input_ids, arguments = build_torch_arguments(inputs, targets)
        logits, cache = model.run_with_cache(input_ids, **arguments)
        return logits.numpy(), cache[pattern_name].numpy()

    return run


TOOLS = {"t5peek": prepare_t5peek, "transformers": prepare_transformers, "transformer_lens": prepare_transformer_lens}


def time_calls(run, batches, repeat_count):
    """Returns the mean over `batches` of the least wall-clock and CPU seconds of `repeat_count` warm calls."""
    run(*batches[0])
    durations = np.zeros((repeat_count, len(batches), 2))
    for repeat, index in np.ndindex(repeat_count, len(batches)):
        start = np.array([time.perf_counter(), time.process_time()])
        run(*batches[index])
        durations[repeat, index] = [time.perf_counter(), time.process_time()] - start
    return durations.min(axis=0).mean(axis=0)


def run_worker(flags):
    """Times the tool `flags.worker`, and saves its timings and values beside the workload."""
    inputs, targets = json.loads(flags.workload.read_text())
    run = TOOLS[flags.worker](flags.model)
    singles = [([row], [target]) for row, target in zip(inputs, targets, strict=True)][: flags.serial_count]
    timings = [time_calls(run, batches, flags.repeats) for batches in (singles, [(inputs, targets)])]
    logits, pattern = run(inputs, targets)
    is_token = pad_rows(targets) != 0
    values = {"logits": logits[is_token], "pattern": pattern.swapaxes(1, 2)[is_token]}
    np.savez(flags.workload.with_name(flags.worker), timings=timings, **values)


def write_workload(flags, path):
    """Writes the token ids of the questions and their targets to `path`."""
    sys.path.append(str(REPOSITORY))  # t5peek need not be installed
    import t5peek
    from t5peek.engine.loading import plan_model

    text = plan_model(flags.model).text
    examples = t5peek.questions(*filter(None, [flags.questions]), limit=flags.count)
    inputs = text.encode_questions([example.question for example in examples])
    path.write_text(json.dumps([inputs, text.encode([example.target for example in examples])]))


def compare_tools(flags, directory):
    """Prints one row for each tool. Exits with an error if a peer's values differ from t5peek's."""
    workload = Path(directory) / "workload.json"
    write_workload(flags, workload)
    pythons = {"t5peek": sys.executable, "transformers": flags.peer_python, "transformer_lens": flags.lens_python}
    print(f"| Tool | One question: ms, CPU ms, ratio | {flags.count} questions: the same | Peak GB | Difference |")
    print("|---|---|---|---|---|")
    results = {}
    for tool in filter(pythons.get, pythons):
        process = time_process([pythons[tool], __file__, *sys.argv[1:], f"--worker={tool}", f"--workload={workload}"])
        result = results[tool] = dict(np.load(workload.with_name(f"{tool}.npz")))
        own = results["t5peek"]
        cells = [
            f"{1e3 * seconds:.0f}, {1e3 * cpu_seconds:.0f}, {seconds / own_seconds:.2f}"
            for (seconds, cpu_seconds), (own_seconds, _) in zip(result["timings"], own["timings"], strict=True)
        ]
        difference = max(abs(result[name] - own[name]).max() / abs(own[name]).max() for name in ("logits", "pattern"))
        print(f"| {tool} | {' | '.join(cells)} | {process['peak_bytes'] / 1e9:.1f} | {difference:.1e} |", flush=True)
        if not difference <= TOLERANCE:
            sys.exit(f"The values of {tool} differ from t5peek's by {difference:.1e}, which is over {TOLERANCE}.")


def main():
    """Runs the comparison, or with `--worker` one tool."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="google/flan-t5-base", help="a Hugging Face model with T5's special ids")
    parser.add_argument("--questions", help="a question file; by default the built-in questions")
    parser.add_argument("--count", type=int, default=32, help="the number of questions in the batch")
    parser.add_argument("--serial_count", type=int, default=8, help="the number of questions that are run singly")
    parser.add_argument("--repeats", type=int, default=5, help="the number of timings, of which the shortest counts")
    parser.add_argument("--peer_python", default=sys.executable, help="a Python that has torch and transformers")
    parser.add_argument("--lens_python", help="a Python that has transformer-lens; without it, that row is omitted")
    parser.add_argument("--worker", choices=TOOLS, help=argparse.SUPPRESS)
    parser.add_argument("--workload", type=Path, help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.worker:
        run_worker(flags)
    else:
        with tempfile.TemporaryDirectory() as directory:
            compare_tools(flags, directory)


if __name__ == "__main__":
    main()
