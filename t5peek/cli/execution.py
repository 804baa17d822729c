"""Executes one run: checks its inputs and its directory, resumes after its finished steps, and writes the results."""

import contextlib
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax

from t5peek.cli.gin_config import Configuration, serialize_config
from t5peek.cli.locations import find_default_directory, list_default_directories
from t5peek.cli.run_plan import ModelCache, RunPlan
from t5peek.cli.summary import build_common_summary, format_directory_hint, print_results
from t5peek.common.errors import StorageError, UserError
from t5peek.common.input_warnings import CollectedWarnings, collect_warnings
from t5peek.common.multihost import broadcast_from_primary, is_primary_host, synchronize_errors
from t5peek.common.progress import logger
from t5peek.reporting.content import ReportContent
from t5peek.reporting.page import render_report
from t5peek.runs.identity import FORMAT_VERSION, Identity, serialize_identity
from t5peek.runs.run_directory import GIN_FILE, SUMMARY_FILE, RunDirectory
from t5peek.runs.step_cache import DiskStepCache


def execute_command(configuration: Configuration, model_cache: ModelCache | None = None) -> None:
    """Runs a command to its end. Every host calls this, and makes the same collective calls.

    Args:
        configuration: The command and its options. It must be gin's global configuration.
        model_cache: Shared by the runs of a sweep, which reuse each other's model and print no results.

    Raises:
        UserError: A setting, an input or the run directory is invalid.
    """
    is_standalone = model_cache is None
    output_directory = configuration.options.output_dir
    with contextlib.ExitStack() as locks, collect_warnings() as warnings:
        run = RunPlan(configuration)

        def lock_directory(path: str) -> RunDirectory:
            directory = RunDirectory(path, configuration.defaults)
            with synchronize_errors():
                if is_primary_host():
                    locks.enter_context(directory.lock())
                    directory.check_identity(run.identity)
            return directory

        if output_directory:  # before the inputs are read, so that a wrong directory is rejected immediately
            directory = lock_directory(output_directory)
        start_time = time.monotonic()
        # On several hosts loading calls collectives, which must not interleave with those of this thread.
        run.read_inputs(preload_weights=is_standalone and jax.process_count() == 1 and not _may_be_finished(run))
        with synchronize_errors():
            run.check_inputs()
        input_seconds = time.monotonic() - start_time
        _check_hosts_agree(run.identity)
        if not output_directory:
            directory = lock_directory(find_default_directory(run.macros, run.identity, configuration.defaults))
        macros = run.get_reproducible_macros()
        config_text = serialize_config({name: macros[name] for name in configuration.macros})

        if stored_summary := broadcast_from_primary(lambda: _begin_run(directory, run.identity, config_text)):
            logger.info("This run is already finished.")
            summary = json.loads(stored_summary)
        else:
            logger.info(f"Running {configuration.spec.name} into {directory.path}")
            if run.inputs.optional_questions and run.get_task_macros():
                logger.info(f"Grading: {_describe_grading(run)}")
            for message in warnings:
                logger.info(f"warning: {message}")
            step_cache = DiskStepCache(directory)
            step_cache.seconds["inputs"] = input_seconds
            with _allow_corrected_command(directory) if output_directory else contextlib.nullcontext():
                with step_cache.measure_time("weights"), synchronize_errors():
                    model = run.load_model({} if model_cache is None else model_cache)
                content = run.command.run(model, run.inputs, step_cache)
            with synchronize_errors():
                summary = _write_results(run, content, step_cache, config_text, warnings) if is_primary_host() else {}
        if is_standalone:
            print_results(summary, directory, is_default_directory=not output_directory)


def _may_be_finished(run: RunPlan) -> bool:
    output_directory = run.macros["OUTPUT_DIR"]
    paths = [output_directory] if output_directory else list_default_directories(run.identity["command"], run.macros)
    return any(RunDirectory(str(path)).read_file(SUMMARY_FILE) for path in paths)


def _check_hosts_agree(identity: Identity) -> None:
    local_identity = json.dumps(serialize_identity(identity)).encode()
    primary_identity = broadcast_from_primary(lambda: local_identity)
    with synchronize_errors():
        if primary_identity != local_identity:
            raise UserError("its settings or inputs are not host 0's. Give every host the same command and files.")


def _begin_run(directory: RunDirectory, identity: Identity, config_text: str) -> bytes | None:
    """Returns the summary as JSON if the run is already finished."""
    directory.begin_run(identity)
    stored = directory.read_identity()
    summary = directory.read_summary()
    is_earlier_format = stored is not None and stored.format_version < FORMAT_VERSION
    if is_earlier_format:
        logger.info(
            f"{directory.path} is from an earlier release of t5peek, and keeps that release's defaults and finished "
            "work. For the corrections in CHANGELOG.md, set a new OUTPUT_DIR."
        )
    if not (is_earlier_format and summary):
        directory.write_if_changed(GIN_FILE, config_text.encode())
    return None if summary is None else json.dumps(summary).encode()


@contextlib.contextmanager
def _allow_corrected_command(directory: RunDirectory) -> Iterator[None]:
    """An error's remedy changes the run's identity, so the directory must accept the change, or the message say so."""
    try:
        yield
    except StorageError:
        raise
    except UserError as error:
        if is_primary_host() and not directory.mark_replaceable():
            error.args = (f"{error} {format_directory_hint(directory)}",)
        raise


def _describe_grading(run: RunPlan) -> str:
    macros = run.get_task_macros()
    return ", ".join(f"{name}={','.join(value) if name == 'METRICS' else value}" for name, value in macros.items())


def _write_results(
    run: RunPlan, content: ReportContent, step_cache: DiskStepCache, config_text: str, warnings: CollectedWarnings
) -> dict[str, Any]:
    """Returns the summary that was written."""
    command_name = run.identity["command"]
    plan = run.inputs.optional_plan
    questions = run.inputs.optional_questions
    sources = [run.macros["MODEL"], questions.name if questions and run.macros.get("TASK") else None]
    secondary_label = "Training questions" if run.command.trains else "Scoring questions"
    metadata = run.inputs.get_report_metadata(secondary_label)
    if questions and run.get_task_macros():
        metadata["Grading"] = _describe_grading(run)
    with step_cache.measure_time("report"):
        files = render_report(
            content,
            title=f"t5peek {command_name}: {run.macros['MODEL']}" if plan else f"t5peek {command_name}",
            subject=" on ".join(Path(source).name for source in sources if source),
            metadata=metadata | run.command.get_report_metadata(),
            config_text=config_text,
            warnings=warnings,
        )
    summary = {
        "command": command_name,
        "model": plan and plan.checkpoint.source,
        "questions": questions and {"name": questions.name, "count": len(questions)},
        "steps_reused": step_cache.reused_count,
        **build_common_summary(content, step_cache.seconds, mesh=plan and dict(plan.mesh.shape)),
        "settings": run.get_reproducible_macros() | run.get_task_macros(),
        "warnings": list(warnings),
    }
    if run.command.writes_model:
        model_digest = step_cache.directory.digest_model()
        summary["model_written"] = model_digest and model_digest.current
    step_cache.directory.finish_run(files, summary)
    return summary
