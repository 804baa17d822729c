"""What the driver and its workers share. It needs only NumPy, so the peers can have their own environment."""

import dataclasses
import json
import math
import os
import resource
import subprocess
import sys
import time
import zlib
from pathlib import Path

import numpy as np

TRAINING_BATCH_SIZE = 32
_RSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024


@dataclasses.dataclass
class Workload:
    """The input of every worker.

    Attributes:
        inputs: The token ids of each question.
        targets: The token ids of each answer.
        max_tokens: The longest generated answer.
        repeat_count: The number of timings, of which the shortest counts.
        platform: JAX's name for the default backend.
        scratch_directory: For temporary files.
        model_directory: A Hugging Face directory, or None for random weights.
        shape: The fields of `T5Config`, for random weights.
        questions: The text of `inputs`, with a real model.
        dtype: Of the weights.
    """

    inputs: list[list[int]]
    targets: list[list[int]]
    max_tokens: int
    repeat_count: int
    platform: str
    scratch_directory: str
    model_directory: str | None = None
    shape: dict | None = None
    questions: list[str] | None = None
    dtype: str = "float32"

    def take_first(self, count):
        """Returns a copy with only the first `count` questions."""
        questions = self.questions and self.questions[:count]
        return dataclasses.replace(self, inputs=self.inputs[:count], targets=self.targets[:count], questions=questions)


def draw_random_weight(name, shape):
    """Returns values of `shape` that depend only on t5peek's `name` for the weight, so all workers get the same."""
    if name.endswith("norm"):
        return np.ones(shape, np.float32)
    fan_in = math.prod(shape[1:]) if name.endswith("/o") else shape[-1]
    scale = 1.0 if name == "embedding" else fan_in**-0.5
    if name.endswith("/q"):
        scale /= 8
    # Repeating a short draw keeps the largest shapes fast.
    generator = np.random.default_rng(zlib.crc32(name.encode()))
    values = generator.standard_normal(min(math.prod(shape), 1_000_003), np.float32)
    return np.resize(values * np.float32(scale), shape)


def time_function(function, repeat_count):
    """Returns the fewest `seconds` of `repeat_count` calls of `function`, and its `result`."""
    durations = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        result = function()
        durations.append(time.perf_counter() - start)
    return {"seconds": min(durations), "result": result}


def time_process(command, **options):
    """Returns the `seconds` and `peak_bytes` of `command`, started with Popen's `options`. Exits if it fails."""
    start = time.perf_counter()
    paths = [str(Path(__file__).resolve().parents[2]), os.environ.get("PYTHONPATH")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, **options)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{' '.join(map(str, command))} failed.")
    return {"seconds": time.perf_counter() - start, "peak_bytes": usage.ru_maxrss * _RSS_UNIT_BYTES}


def run_worker(cases, get_device_bytes):
    """Runs one of `cases`, as `SCRIPT CASE WORKLOAD.json RESULT.json`. `get_device_bytes` is falsy on a CPU."""
    case, workload_path, result_path = sys.argv[1:]
    result = cases[case](Workload(**json.loads(Path(workload_path).read_text())))
    host_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _RSS_UNIT_BYTES
    Path(result_path).write_text(json.dumps(result | {"peak_bytes": get_device_bytes() or host_bytes}))
