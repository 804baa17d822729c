"""Commands as processes: imports, signals, closed streams and several hosts."""

import contextlib
import signal
import socket
import subprocess
import sys
import time

import pandas as pd
import pytest

from t5peek import prune
from tests.commands import read_files, read_summary, run_command, to_flags

TIMEOUT_SECONDS = 600
TABLES = ("curve.csv", "differences.csv", "heads.csv", "predictions.jsonl")


@pytest.fixture
def start_python(subprocess_environment):
    """Starts Python processes, and kills those that remain at the end of the test."""
    with contextlib.ExitStack() as stack:
        # A shell's background job ignores SIGINT, and its children would inherit that.
        stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))

        def start_process(*arguments, **variables):
            process = subprocess.Popen(
                [sys.executable, *arguments],
                env=subprocess_environment | variables,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start_process


@pytest.fixture
def start_two_hosts(start_python, pruning_macros):
    """Starts `prune` on two hosts without a shared disk: the second gets an OUTPUT_DIR that cannot be written."""

    def start_processes(**second_host_macros):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        processes = []
        for index, change in enumerate([{"OUTPUT_DIR": "run"}, {"OUTPUT_DIR": "/dev/null/run"} | second_host_macros]):
            flags = to_flags(**pruning_macros | change)
            flags += [f"--coordinator_address={address}", "--process_count=2", f"--process_index={index}"]
            processes.append(start_python("-m", "t5peek.prune", *flags, JAX_COORDINATOR_BIND_ADDRESS=address))
        return processes

    return start_processes


def wait_for_new_step(directory, process):
    initial_count = len(list(directory.glob("steps/*")))
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while len(list(directory.glob("steps/*"))) == initial_count:
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline, "the run hangs"
        time.sleep(0.005)


def test_interrupt_during_garbage_collection_stops_the_run(start_python):
    program = """
import gc, signal
from t5peek.cli import main
def collect_garbage(*_):
    gc.callbacks.append(lambda *_: signal.default_int_handler(signal.SIGINT, None))
    gc.collect()
    return 0
main.main = collect_garbage
main.launch(None)
"""
    process = start_python("-c", program)
    _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert (process.returncode, stderr.split()[0]) == (130, "Interrupted.")


@pytest.mark.slow
def test_question_file_needs_no_tensorflow_and_keeps_task_metrics(start_python, macros):
    process = start_python("-Ximporttime", "-m", "t5peek.answer", *to_flags(**macros, OUTPUT_DIR="out"))
    _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    imported = {line.rpartition("|")[2].strip() for line in stderr.splitlines()}
    assert process.returncode == 0
    assert imported & {"jax", "tensorflow", "seqio"} == {"jax"}
    metrics = pd.read_csv("out/metrics.csv", index_col="metric")["value"]
    assert metrics["task/exact_match"] == metrics["exact_match"] == 50
    assert metrics["task/f1"] == metrics["f1"]


@pytest.mark.slow
def test_run_continues_after_hangup_and_closed_output(start_python, macros, tmp_path):
    process = start_python("-m", "t5peek.answer", *to_flags(**macros, OUTPUT_DIR="out"))
    assert process.stderr.readline().startswith("Running answer")
    process.stdout.close()
    process.stderr.close()
    process.send_signal(signal.SIGHUP)
    assert process.wait(timeout=TIMEOUT_SECONDS) == 0
    assert (tmp_path / "out/summary.json").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("skip_figure_rendering")
def test_interrupted_and_killed_run_gives_the_same_tables(start_python, pruning_directory, pruning_macros, tmp_path):
    directory = tmp_path / "run"
    arguments = ["-m", "t5peek.prune", *to_flags(**pruning_macros, OUTPUT_DIR=directory)]
    process = start_python(*arguments)
    wait_for_new_step(directory, process)
    process.send_signal(signal.SIGINT)
    _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert (process.returncode, "Traceback" in stderr) == (130, False), stderr

    process = start_python(*arguments)
    wait_for_new_step(directory, process)
    process.kill()
    process.wait()
    assert not (directory / "summary.json").exists()

    assert run_command(prune, **pruning_macros, OUTPUT_DIR=directory) == 0
    assert read_summary(directory)["steps_reused"] >= 2
    assert read_files(directory, TABLES) == read_files(pruning_directory, TABLES)


@pytest.mark.slow
def test_two_hosts_resume_after_either_is_killed_and_match_one_host(start_two_hosts, pruning_directory, tmp_path):
    directory = tmp_path / "run"
    for killed_index in (1, 0):
        processes = start_two_hosts()
        wait_for_new_step(directory, processes[0])
        processes.pop(killed_index).kill()
        processes[0].communicate(timeout=TIMEOUT_SECONDS)
        assert processes[0].returncode != 0
        assert not (directory / "summary.json").exists()

    primary, secondary = start_two_hosts()
    primary_stdout, primary_stderr = primary.communicate(timeout=TIMEOUT_SECONDS)
    secondary_stdout, secondary_stderr = secondary.communicate(timeout=TIMEOUT_SECONDS)
    assert (primary.returncode, secondary.returncode) == (0, 0), primary_stderr
    assert "Report: " in primary_stdout and "Report: " not in secondary_stdout
    assert "Running prune" in primary_stderr and "Running prune" not in secondary_stderr
    assert read_summary(directory)["devices"]["hosts"] == 2
    assert read_summary(directory)["steps_reused"] >= 2
    assert read_files(directory, ["predictions.jsonl"]) == read_files(pruning_directory, ["predictions.jsonl"])
    for name in ("curve.csv", "heads.csv"):
        pd.testing.assert_frame_equal(pd.read_csv(directory / name), pd.read_csv(pruning_directory / name), rtol=1e-4)


@pytest.mark.slow
def test_user_error_on_one_host_stops_both(start_two_hosts):
    for process in start_two_hosts(TASK="absent.jsonl"):
        _, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        assert process.returncode == 2, stderr
        assert "error: On host 1: " in stderr and "absent.jsonl" in stderr
