"""Runs t5peek and its peers side by side, each in its own process, and checks that their outputs agree.

    python tools/benchmark answer grad_avg one_question prune --questions=FILE --peer_python=PYTHON
    python tools/benchmark answer grad_avg gradients noise train --shape=large

docs/speed.md has the method and the current figures.
"""

import argparse
import dataclasses
import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

SCRIPT_DIRECTORY = Path(__file__).resolve().parent
sys.path.append(str(SCRIPT_DIRECTORY.parents[1]))  # t5peek need not be installed

import numpy as np  # noqa: E402
import pandas as pd  # noqa: E402
from harness import Workload, time_process  # noqa: E402

from t5peek.engine import compilation_cache  # noqa: E402
from t5peek.nn.config import T5Config  # noqa: E402
from t5peek.nn.shapes import SHAPES  # noqa: E402

CASES = ["answer", "grad_avg", "gradients", "noise", "train", "one_question", "prune"]
COLUMN_WIDTHS = {
    "case": 12,
    "implementation": 23,
    "questions": 9,
    "seconds": 7,
    "per second": 10,
    "t5peek speedup": 14,
    "peak GB": 7,
    "of peak FLOP/s": 14,
    "check": 0,
}


class Comparison(NamedTuple):
    """Whether two outputs agree, and a description for the table."""

    agrees: bool
    description: str


class Benchmark:
    """Has a method `run_CASE` for each of `CASES`, which prints its rows as they are measured."""

    def __init__(self, flags, scratch_directory):
        self.flags = flags
        self.scratch_directory = Path(scratch_directory)
        self.agrees = True
        # Queried in another process, so that this one never holds the accelerator.
        script = "import jax; print(jax.default_backend(), jax.device_count(), jax.devices()[0].device_kind)"
        self.devices = subprocess.check_output([sys.executable, "-c", script], text=True).strip()
        backend = self.devices.split()[0]
        # An accelerator needs more questions to be busy, and nobody would give it one at a time.
        default_count, default_serial_count = (400, 24) if backend == "cpu" else (3610, 0)
        self.count = flags.count or default_count
        build_workload = self._build_random_workload if flags.shape else self._build_real_workload
        self.workload = build_workload(
            repeat_count=flags.repeats,
            platform=backend,
            scratch_directory=scratch_directory,
            dtype=flags.dtype,
        )
        self.serial_workload = self.workload.take_first(
            default_serial_count if flags.serial_count is None else flags.serial_count
        )
        self.peak_flops = self._run_t5peek("peak_flops")["result"]

    def run_answer(self):
        """Greedy decoding, against CTranslate2 or, with random weights, transformers."""
        timing = self._run_t5peek("answer")
        self._add_t5peek_row("answer", timing, count_forward_flops(self.config, self.workload.inputs, timing["result"]))
        if self.workload.model_directory:
            name = "CTranslate2 float32"
            peer = self._run_peer("ctranslate2_answer", dataclasses.replace(self.workload, dtype="float32"))
        else:
            name = "transformers"
            peer = self._run_peer("transformers_answer")
        self._add_peer_row(name, peer, self._compare_answers(timing["result"], peer["result"]))

    def run_grad_avg(self):
        """Head scores, against PyTorch in batches and one question at a time."""
        timing = self._run_t5peek("grad_avg")
        flop_count = count_scoring_flops(self.config, self.workload.inputs, self.workload.targets)
        self._add_t5peek_row("grad_avg", timing, flop_count)
        peer = self._run_peer("grad_avg")
        self._add_peer_row("batched PyTorch", peer, self._compare_scores(timing["result"], peer["result"]))
        self._run_serial_peer("grad_avg")

    def run_gradients(self):
        """Gradient maps, against PyTorch one question at a time."""
        self._add_t5peek_row("gradients", self._run_t5peek("gradients"))
        self._run_serial_peer("gradients")

    def run_noise(self):
        """Decoding with noise, against decoding without it."""
        noisy, clean = self._run_t5peek("noise"), self._run_t5peek("answer")
        self._add_t5peek_row("noise", noisy)
        self._add_peer_row("t5peek without noise", clean, self._compare_answers(noisy["result"], clean["result"]))

    def run_train(self):
        """One epoch, against transformers."""
        timing = self._run_t5peek("train")
        self._add_t5peek_row("train", timing)
        peer = self._run_peer("train")
        self._add_peer_row("transformers, Adafactor", peer, self._compare_scores(timing["result"], peer["result"]))

    def run_one_question(self):
        """The latency of one answer, against transformers."""
        workload = self.workload.take_first(self.flags.serial_count or 24)
        timing = self._run_t5peek("one_question", workload)
        self._add_t5peek_row("one_question", timing)
        peer = self._run_peer("one_question", workload)
        self._add_peer_row("transformers", peer, self._compare_answers(timing["result"], peer["result"]))

    def run_prune(self):
        """Entire processes. The table says how many programs the compilation cache lacked."""
        output_directory = Path(self.flags.output_dir or self.scratch_directory / "run")
        question_count = len(self.workload.inputs)
        macros = {
            "MODEL": self.workload.model_directory,
            "LIMIT": question_count,
            "METHODS": ["grad_avg"],
            "DTYPE": self.workload.dtype,
            "STOP_BELOW": None,
            "MAX_PRUNED": 0.5,
            "TARGET": "first",
            "TOKENIZATION": "seqio",  # that of `self.tokenizer`, which decodes the peer's answers
            "OUTPUT_DIR": output_directory,
        }
        if self.flags.questions:
            macros["TASK"] = self.flags.questions
        bindings = [f"--gin.{name}={value}" for name, value in macros.items()]
        cached_count = _count_cached_programs()
        timing = time_process([sys.executable, "-m", "t5peek.prune", "--gin_file=lif.gin", *bindings])
        timing |= {"count": question_count, "note": f"compiled {_count_cached_programs() - cached_count} programs"}
        self._add_t5peek_row("prune", timing)
        peer = self._run_peer("prune")
        peer["seconds"] -= peer["conversion_seconds"]

        lines = (output_directory / "predictions.jsonl").read_text().splitlines()
        predictions = [json.loads(line)["prediction"] for line in lines]
        peer_predictions = [self.tokenizer.decode(ids) for answers in peer["result"]["answers"] for ids in answers]
        agrees, description = self._compare_answers(predictions, peer_predictions)
        is_active = pd.read_csv(output_directory / "heads.csv")["pruned_round"].isna()
        mismatch_count = (is_active != peer["result"]["is_active"]).sum()
        comparison = Comparison(agrees and not mismatch_count, f"{description}, {mismatch_count} heads differ")
        self._add_peer_row("CTranslate2 + PyTorch", peer, comparison)

    def _build_random_workload(self, **fields):
        self.config = SHAPES[self.flags.shape]
        generator = np.random.default_rng(0)

        def draw_sequences(mean_length):
            lengths = 1 + generator.poisson(mean_length - 2, self.count)
            return [[*generator.integers(3, 32000, length).tolist(), 1] for length in lengths]

        # The lengths of a real question and its answer. Random weights never end an answer before `max_tokens`.
        return Workload(draw_sequences(14), draw_sequences(5), 5, shape=dataclasses.asdict(self.config), **fields)

    def _build_real_workload(self, **fields):
        import t5peek
        from t5peek.checkpoints import open_checkpoint, read_tokenizer

        checkpoint = open_checkpoint(self.flags.model)
        self.config = checkpoint.config
        self.tokenizer = read_tokenizer(checkpoint.vocabulary_path)
        examples = t5peek.questions(self.flags.questions, limit=self.count)
        questions = [example.question for example in examples]
        return Workload(
            inputs=self.tokenizer.encode(questions),
            targets=self.tokenizer.encode([example.target for example in examples]),
            max_tokens=32,
            model_directory=str(Path(checkpoint.vocabulary_path).parent),
            questions=questions,
            **fields,
        )

    def _run_t5peek(self, case, workload=None):
        return self._run_worker(sys.executable, "t5peek_worker.py", case, workload or self.workload)

    def _run_peer(self, case, workload=None):
        return self._run_worker(self.flags.peer_python, "peer_worker.py", case, workload or self.workload)

    def _run_worker(self, python, script, case, workload):
        workload_path, result_path = self.scratch_directory / "workload.json", self.scratch_directory / "result.json"
        workload_path.write_text(json.dumps(vars(workload)))
        timing = time_process([python, SCRIPT_DIRECTORY / script, case, workload_path, result_path])
        return timing | json.loads(result_path.read_text()) | {"count": len(workload.inputs)}

    def _run_serial_peer(self, case):
        if self.serial_workload.inputs:
            peer = self._run_peer(f"serial_{case}", self.serial_workload)
            scores = self._run_t5peek(case, dataclasses.replace(self.serial_workload, repeat_count=1))["result"]
            self._add_peer_row("PyTorch, one by one", peer, self._compare_scores(scores, peer["result"]))

    def _add_t5peek_row(self, case, timing, flop_count=None):
        note = timing.get("note") or f"first call {timing['first_seconds']:.1f} s"
        self._t5peek_row = _build_row(case, "t5peek", timing, note)
        if flop_count:
            self._t5peek_row["of peak FLOP/s"] = f"{flop_count / timing['seconds'] / self.peak_flops:.0%}"
        _print_row(self._t5peek_row)

    def _add_peer_row(self, name, timing, comparison):
        row = _build_row(self._t5peek_row["case"], name, timing, comparison.description)
        row["t5peek speedup"] = f"{self._t5peek_row['per second'] / row['per second']:.2f}x"
        self.agrees &= comparison.agrees
        _print_row(row)

    def _compare_answers(self, actual, expected):
        proportion = np.mean([first == second for first, second in zip(actual, expected, strict=True)])
        bfloat16_minimum = 0 if self.flags.shape else 0.98  # with random weights, most tokens are near ties
        min_proportion = 1 if self.workload.dtype == "float32" else bfloat16_minimum
        return Comparison(proportion >= min_proportion, f"{proportion:.1%} same answers")

    def _compare_scores(self, actual, expected):
        error = np.max(np.abs(np.subtract(actual, expected)) / np.abs(expected))
        return Comparison(error < (1e-3 if self.workload.dtype == "float32" else 0.3), f"scores within {error:.0e}")


def count_forward_flops(config: T5Config, inputs, outputs):
    """Returns the floating-point operations in the products with weights, for the tokens of `inputs` and `outputs`."""
    projection = config.d_model * config.num_heads * config.d_kv
    feed_forward = (3 if config.gated else 2) * config.d_model * config.d_ff
    per_input = config.encoder_layers * (4 * projection + feed_forward) + config.decoder_layers * 2 * projection
    per_output = config.decoder_layers * (6 * projection + feed_forward) + config.d_model * config.vocab_size
    return 2 * (per_input * sum(map(len, inputs)) + per_output * sum(map(len, outputs)))


def count_scoring_flops(config: T5Config, inputs, targets):
    """Returns the operations forward, backward to the activations, and in the outer products for W_q, W_k and W_v."""
    product_count = (3 * config.encoder_layers + 2 * config.decoder_layers) * sum(map(len, inputs))
    product_count += 4 * config.decoder_layers * sum(map(len, targets))
    projection = config.d_model * config.num_heads * config.d_kv
    return 2 * count_forward_flops(config, inputs, targets) + 2 * product_count * projection


def _build_row(case, implementation, timing, check):
    return {
        "case": case,
        "implementation": implementation,
        "questions": timing["count"],
        "seconds": timing["seconds"],
        "per second": timing["count"] / timing["seconds"],
        "t5peek speedup": "",
        "peak GB": timing["peak_bytes"] / 1e9,
        "of peak FLOP/s": "",
        "check": check,
    }


def _print_row(row):
    cells = {name: f"{value:.2f}" if isinstance(value, float) else str(value) for name, value in row.items()}
    print("  ".join(cells[name].ljust(width) for name, width in COLUMN_WIDTHS.items()), flush=True)


def _count_cached_programs():
    directory = os.environ.get("JAX_COMPILATION_CACHE_DIR") or compilation_cache.DEFAULT_DIRECTORY
    return len(list(Path(directory).glob("*")))


def _describe_processor():
    path = Path("/proc/cpuinfo")
    if not path.exists():
        return platform.processor()
    entries = [line.partition(":") for line in path.read_text().splitlines()]
    fields = {name.strip(): value.strip() for name, _, value in entries}
    extensions = {"avx2", "avx512f", "avx512_bf16", "amx_bf16"} & set(fields.get("flags", "").split())
    return f"{fields.get('model name')}, family {fields.get('cpu family')}, {' '.join(sorted(extensions))}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--model", default="google/flan-t5-base", help="a hub name or a Hugging Face directory")
    parser.add_argument("--questions", help="a question file; by default the built-in questions")
    parser.add_argument("--shape", choices=SHAPES, help="random weights and tokens, instead of a model and questions")
    parser.add_argument("--count", type=int, help="the number of questions: 400 on a CPU, and otherwise 3,610")
    parser.add_argument(
        "--serial_count", type=int, help="the number also run one at a time: 24 on a CPU, and otherwise 0"
    )
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--repeats", type=int, default=2, help="the shortest of this many timings counts")
    parser.add_argument("--peer_python", default=sys.executable, help="has torch, transformers and ctranslate2")
    parser.add_argument("--output_dir", help="a new directory in which to keep prune's run")
    flags = parser.parse_args()
    if flags.output_dir and Path(flags.output_dir).exists():
        parser.error("--output_dir exists, and a resumed run would not be timed in full")
    if flags.shape and {"one_question", "prune"} & set(flags.cases):
        parser.error("one_question and prune need a real model")

    with tempfile.TemporaryDirectory(prefix="t5peek-benchmark-") as scratch_directory:
        benchmark = Benchmark(flags, scratch_directory)
        hardware = f"{os.cpu_count()} cores of {_describe_processor()}; {benchmark.devices}"
        print(f"{flags.shape or flags.model} in {flags.dtype}; {hardware}")
        print(f"Peak rate of matrix products: {benchmark.peak_flops / 1e9:,.0f} GFLOP/s")
        _print_row({name: name for name in COLUMN_WIDTHS})
        for case in flags.cases:
            getattr(benchmark, f"run_{case}")()
    if not benchmark.agrees:
        sys.exit("The implementations' outputs disagree.")


if __name__ == "__main__":
    main()
