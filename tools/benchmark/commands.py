"""Times every command, and the Python call behind it, on an input and on one ten times as large.

    python tools/benchmark/commands.py --questions=FILE --sentences=FILE --patterns=PATH --facts=PATH --corpus=FILE

docs/speed.md has the method and the current figures.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from harness import time_function, time_process

import t5peek

# By command: the macro that sets the size, its small value, and the other settings.
CASES = {
    "answer": ("LIMIT", 150, {}),
    "importance": ("LIMIT", 60, {}),
    "prune": ("LIMIT", 25, {"MAX_PRUNED": 0.2, "RANDOM_SEEDS": 1}),
    "export": ("LIMIT", 25, {"ROUND": 2}),
    "gradients": ("LIMIT", 25, {"TYPE_SHUFFLE": False, "TYPE_AGREEMENT": False}),
    "noise": ("LIMIT", 40, {"ABSOLUTE_SIGMAS": [0.1], "RELATIVE_SIGMAS": [], "NOISE_SEEDS": 1}),
    "trace": ("LIMIT", 2, {"METHODS": ["first_order"]}),
    "finetune": ("TRAIN_STEPS", 2, {"LIMIT": 400, "BATCH_SIZE": 16}),
    "amnesic": ("WORDS", 400, {"MODES": ["unmasked"], "GRID_LAYERS": []}),
    "consistency": ("LIMIT", 6, {"RELATIONS": ["P20", "P36", "P449"]}),
    "causal": ("LIMIT", 6, {"RELATIONS": ["P20", "P449"], "BASELINE_SUBJECTS": 10}),
    "batch": ("LIMIT", 25, {"STUDIES": ["importance"]}),
}


def get_input_macros(command, flags, scratch_directory):
    """Returns the macros that name the model and the inputs of `command`."""
    relations = {"MODEL": flags.model, "PATTERNS": flags.patterns, "FACTS": flags.facts}
    return {
        "export": {"RUN": f"{scratch_directory}/prune-1", "TASK": flags.questions},
        "trace": {"MODEL": flags.model, "TASK": f"{scratch_directory}/unanswered.jsonl"},
        "amnesic": {"MODEL": flags.model, "SENTENCES": [flags.sentences]},
        "consistency": relations,
        "causal": relations | {"CORPUS": [flags.corpus]},
        "batch": {"MODELS": [flags.model], "TASKS": [flags.questions]},
    }.get(command, {"MODEL": flags.model, "TASK": flags.questions})


def call_study(command, model, macros, scratch_directory):
    """Does the work of `command` with `macros` from Python, including reading the inputs."""
    settings = {name.lower(): value for name, value in macros.items() if name != "MODEL"}
    limit = settings.pop("limit", None)
    if command == "export":
        mask = t5peek.HeadMask.ones(model.config)
        for factors in mask.factors.values():
            factors[:, 4::5] = 0
        directory = tempfile.mkdtemp(dir=scratch_directory)
        t5peek.save(t5peek.compact(model, mask), directory)
        return t5peek.studies.answer(t5peek.load(directory), t5peek.questions(settings["task"], limit=limit))
    if command == "amnesic":
        inputs = [t5peek.treebanks(settings.pop("sentences"))]
    elif "patterns" in settings:
        names = settings.pop("relations")
        inputs = [t5peek.relations(settings.pop("patterns"), settings.pop("facts"), names=names, limit=limit)]
    else:
        inputs = [t5peek.questions(settings.pop("task"), limit=limit)]
    if command == "causal":
        inputs.append(settings.pop("corpus"))
    return getattr(t5peek.studies, command)(model, *inputs, **settings)


def time_command(command, factor, flags, scratch_directory):
    """Runs `command` at `factor` times its small size. Returns its macros, its table cells, and seconds by phase."""
    size_macro, size, settings = CASES[command]
    macros = get_input_macros(command, flags, scratch_directory) | settings | {size_macro: size * factor}
    output_directory = Path(scratch_directory, f"{command}-{factor}")
    bindings = [f"--gin.{name}={value!r}" for name, value in (macros | {"OUTPUT_DIR": str(output_directory)}).items()]
    timing = time_process([sys.executable, "-m", f"t5peek.{command}", *bindings], stderr=subprocess.DEVNULL)
    cells = f"{size_macro}={size * factor}, {timing['seconds']:.1f}, {timing['peak_bytes'] / 1e9:.1f}"
    return macros, cells, json.loads((output_directory / "summary.json").read_text())["seconds"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commands", nargs="*", default=list(CASES), help="by default all; export needs prune before it")
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--questions", required=True, help="at least 1,500")
    for name in ("sentences", "patterns", "facts", "corpus"):
        parser.add_argument(f"--{name}", required=True)
    flags = parser.parse_args()

    print("command, size, seconds, peak GB, seconds from Python, seconds by phase")
    with tempfile.TemporaryDirectory(prefix="t5peek-benchmark-") as scratch_directory:
        # A question without an answer is always traced.
        unanswered = [
            {"question": example.question, "subject": max(example.question.split(), key=len).strip("?,")}
            for example in t5peek.questions(flags.questions, limit=20)
        ]
        Path(scratch_directory, "unanswered.jsonl").write_text(json.dumps(unanswered))
        rows = [
            (command, *time_command(command, factor, flags, scratch_directory))
            for command in flags.commands
            for factor in (1, 10)
        ]

        model = t5peek.load(flags.model)  # after the commands, because a process's peak memory starts at its parent's
        for command, macros, cells, phases in rows:
            seconds = None
            if command != "batch":
                seconds = round(
                    time_function(partial(call_study, command, model, macros, scratch_directory), 1)["seconds"], 1
                )
            print(command, cells, seconds, phases, sep=", ", flush=True)


if __name__ == "__main__":
    main()
