"""Runs commands in the test's process."""

import json
import random
import shutil

from t5peek.cli.main import main


def to_flags(**macros):
    """Returns the command line flags that set `macros`."""
    return [f"--gin.{name}={value}" for name, value in macros.items()]


def run_command(entry_module, *flags, **macros):
    """Runs the command of `entry_module`, such as `t5peek.answer`, and returns its exit status."""
    return main(entry_module.COMMAND, [*flags, *to_flags(**macros)])


def read_summary(directory):
    """Returns the parsed summary.json of the run in `directory`."""
    return json.loads((directory / "summary.json").read_text())


def read_files(directory, names=None):
    """Returns the content of the files `names`, or of all files, below `directory`."""
    names = names or [path.relative_to(directory) for path in directory.rglob("*") if path.is_file()]
    return {name: (directory / name).read_bytes() for name in names}


def assert_resumes(entry_module, finished_directory, directory, exclude=()):
    """Asserts that a copy of a run without its results, with one step damaged and one deleted, gives the same tables.

    Args:
        entry_module: The run's entry point, such as `t5peek.answer`.
        finished_directory: The finished run.
        directory: A new path for the copy, which is resumed from its own config.gin.
        exclude: The tables that may differ.
    """
    shutil.copytree(finished_directory, directory)
    tables = [name for name in read_summary(directory)["files"] if name.endswith((".csv", ".jsonl"))]
    assert tables
    for name in ("summary.json", *tables):
        (directory / name).unlink()
    steps = sorted(directory.glob("steps/*"))
    for index, path in enumerate(random.Random(0).sample(steps, min(2, len(steps)))):
        if index == 0:
            path.write_bytes(path.read_bytes()[:-30])
        else:
            path.unlink()
    assert run_command(entry_module, f"--gin_file={directory}/config.gin", OUTPUT_DIR=directory) == 0
    for name in set(tables) - set(exclude):
        assert (directory / name).read_bytes() == (finished_directory / name).read_bytes(), name


def flip_bit(path):
    """Flips a bit in the middle of the file `path`, or of the largest file below the directory `path`."""
    files = [file for file in [path, *path.rglob("*")] if file.is_file()]
    largest_file = max(files, key=lambda file: file.stat().st_size)
    content = bytearray(largest_file.read_bytes())
    content[len(content) // 2] ^= 1
    largest_file.write_bytes(content)
