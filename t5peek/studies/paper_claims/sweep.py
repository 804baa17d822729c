"""Executes a sweep's runs in one process, and writes one report on all of them.

Each run has its own directory, `MODEL/TASK/STUDY`, and its own identity. So a sweep can later be given more models,
tasks or studies, and then executes only the new runs.
"""

import contextlib
import itertools
import json
import time
from collections.abc import Iterator

import pandas as pd

from t5peek.cli.execution import execute_command
from t5peek.cli.gin_config import Configuration, apply_config, serialize_config
from t5peek.cli.locations import DEFAULT_ROOT
from t5peek.cli.run_plan import ModelCache, RunPlan
from t5peek.cli.summary import build_common_summary, print_results
from t5peek.common.errors import NoCorrectAnswersError
from t5peek.common.hashing import digest_json
from t5peek.common.input_warnings import collect_warnings
from t5peek.common.multihost import broadcast_from_primary, is_primary_host, synchronize_errors
from t5peek.common.progress import logger
from t5peek.evaluation.metrics import EXACT_MATCH, get_task_metric
from t5peek.reporting.page import REPORT_FILE, render_report
from t5peek.reporting.tables import read_table
from t5peek.runs.run_directory import GIN_FILE, SUMMARY_FILE, RunDirectory
from t5peek.studies.paper_claims.claims import evaluate_claims
from t5peek.studies.paper_claims.planning import SweepRun, configure_run, plan_runs
from t5peek.studies.paper_claims.report import build_report

_IDENTITY = {"command": "batch"}


def execute_sweep(sweep: Configuration) -> None:
    """Checks every run, executes the unfinished ones, and writes the report. Every host calls this.

    Args:
        sweep: The options of `batch`. It must be gin's global configuration.

    Raises:
        UserError: A setting, an input or a directory of any run is invalid. No run has started then.
    """
    start_time = time.monotonic()
    config_text = serialize_config(sweep.macros | {"OUTPUT_DIR": None})
    with synchronize_errors():
        runs = plan_runs(sweep)
    with contextlib.ExitStack() as locks:
        for path in _iterate_directories(sweep):
            directory = RunDirectory(path)
            with synchronize_errors():
                configurations = [configure_run(run, sweep, directory.path) for run in runs]
                if is_primary_host():
                    locks.enter_context(directory.lock())
                    directory.check_identity(_IDENTITY)
            may_differ = not sweep.options.output_dir
            if all(_check_run(*pair, may_differ=may_differ) for pair in zip(runs, configurations, strict=True)):
                break
            locks.close()
        broadcast_from_primary(lambda: _begin_sweep(directory, config_text))

        model_cache: ModelCache = {}
        for index, (run, configuration) in enumerate(zip(runs, configurations, strict=True), start=1):
            if run.skip_reason:
                continue
            if run.map_sources:
                maps = [f"{label}={directory.path / source.path}" for label, source in run.map_sources.items()]
                configuration = configuration.replace_macros({"MAPS": [*configuration.options.maps, *maps]})
            logger.info(f"Run {index} of {len(runs)}: {run.path}")
            apply_config(configuration)
            try:
                execute_command(configuration, model_cache)
            except NoCorrectAnswersError as error:
                run.skip_reason = f"Not done. {error}"
                logger.info(run.skip_reason)
        with synchronize_errors():
            if is_primary_host():
                _write_report(runs, directory, config_text, time.monotonic() - start_time)


def _iterate_directories(sweep: Configuration) -> Iterator[str]:
    """Yields OUTPUT_DIR, or else default names. The later ones are for sweeps whose input files have changed."""
    if sweep.options.output_dir:
        yield sweep.options.output_dir
        return
    macros, defaults = json.loads(json.dumps([sweep.macros, sweep.defaults]))  # converts tuples to lists
    overrides = {name: value for name, value in macros.items() if value != defaults.get(name)}
    overrides.pop("MODEL_PARALLEL", None)
    path = DEFAULT_ROOT / f"batch-{digest_json([overrides, list(sweep.extra_statements)])[:8]}"
    yield str(path)
    yield from (f"{path}-{suffix}" for suffix in itertools.count(2))


def _check_run(run: SweepRun, configuration: Configuration, *, may_differ: bool) -> bool:
    """Raises the errors that the run itself would raise before its slow work, and writes nothing.

    If the run's directory holds another run, this returns False if `may_differ`, and otherwise raises `UserError`.
    """

    def compare_with_stored_run() -> bytes | None:
        directory = RunDirectory(configuration.options.output_dir, configuration.defaults)
        if may_differ and directory.list_differences(plan.identity) and not directory.is_replaceable():
            return None
        directory.check_identity(plan.identity)
        return b"compatible"

    with run.label_errors():
        apply_config(configuration)
        with collect_warnings():  # the run itself reports them
            plan = RunPlan(configuration)
            plan.read_inputs()
            with synchronize_errors():
                try:
                    if not run.map_sources:  # those maps are part of the identity, and may not exist yet
                        plan.check_inputs()
                except NoCorrectAnswersError as error:
                    run.skip_reason = f"Not done. {error}"
        return broadcast_from_primary(compare_with_stored_run) is not None


def _begin_sweep(directory: RunDirectory, config_text: str) -> None:
    directory.begin_run(_IDENTITY)
    if directory.read_file(GIN_FILE) != config_text.encode():  # a stored summary then describes other runs
        (directory.path / SUMMARY_FILE).unlink(missing_ok=True)
        directory.write_file(GIN_FILE, config_text.encode())


def _write_report(runs: list[SweepRun], directory: RunDirectory, config_text: str, seconds: float) -> None:
    claim_tables = []
    run_rows = []
    for model, task in dict.fromkeys((run.model, run.task) for run in runs):
        study_tables = {}
        for run in runs:
            if (run.model, run.task) != (model, task):
                continue
            if run.skip_reason:
                run_rows.append((model, task, run.study, run.skip_reason, "", 0))
                continue
            summary = json.loads(directory.read_file(f"{run.path}/{SUMMARY_FILE}") or b"")
            names = [name for name in summary["files"] if name.endswith((".csv", ".jsonl"))]
            # The claims on noise and pruning are about known answers, which only exact match defines as the paper does.
            metric = get_task_metric(summary["settings"].get("METRICS", ()))
            if metric is EXACT_MATCH or summary["command"] not in ("noise", "prune"):
                study_tables[run.study] = {
                    name: read_table(name, directory.read_file(f"{run.path}/{name}")) for name in names
                }
            finding = " ".join([summary["finding"], *(f"Warning: {text}" for text in summary.get("warnings", ()))])
            run_seconds = round(sum(summary["seconds"].values()))
            run_rows.append((model, task, run.study, finding, f"{run.path}/{REPORT_FILE}", run_seconds))
        claim_tables.append(evaluate_claims(study_tables).assign(model=model, task=task))
    claims = pd.concat(claim_tables).set_index(["model", "task"]).reset_index()
    run_table = pd.DataFrame(run_rows, columns=["model", "task", "study", "finding", "report", "seconds"])
    content = build_report(claims, run_table)

    metadata = {"Models": ", ".join(claims["model"].unique()), "Tasks": ", ".join(claims["task"].unique())}
    subject = " on ".join(metadata.values())
    files = render_report(content, title="t5peek batch", subject=subject, metadata=metadata, config_text=config_text)
    summary = _IDENTITY | build_common_summary(content, {"this start": seconds})
    directory.finish_run(files, summary)
    print_results(summary, directory)
