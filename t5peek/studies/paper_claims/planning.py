"""Expands a sweep into its runs: one for each model, task and study."""

import contextlib
import dataclasses
import itertools
import re
import zlib
from collections.abc import Iterator, Sequence

from etils import epath

from t5peek.checkpoints import open_checkpoint
from t5peek.cli.gin_config import Configuration, parse_config
from t5peek.common.errors import UserError
from t5peek.studies.paper_claims.config import STUDIES


@dataclasses.dataclass
class SweepRun:
    """One run of a sweep.

    Attributes:
        model: Its label in directory names and reports.
        task: Likewise.
        study: A key of `STUDIES`.
        sources: Its macros MODEL and TASK.
        map_sources: By label, the importance runs of the sweep whose maps this run reads.
        skip_reason: Why the run has no results, if it has none.
    """

    model: str
    task: str
    study: str
    sources: dict[str, str]
    map_sources: dict[str, "SweepRun"] = dataclasses.field(default_factory=dict)
    skip_reason: str = ""

    @property
    def path(self) -> str:
        """Its directory, relative to the sweep's. It depends on the maps, so adding a task conflicts with no run."""
        path = f"{self.model}/{self.task}/{self.study}"
        return f"{path}-{zlib.crc32(' '.join(self.map_sources).encode()):08x}" if self.map_sources else path

    @contextlib.contextmanager
    def label_errors(self) -> Iterator[None]:
        """Prefixes a `UserError` that the block raises with this run's path."""
        try:
            yield
        except UserError as error:
            raise UserError(f"For {self.path}: {error}") from error


def plan_runs(sweep: Configuration) -> list[SweepRun]:
    """Returns the runs of `sweep` in execution order. Transfer runs are last, after the maps that they read."""
    options = sweep.options
    models = _label_sources(options.models, "MODELS")
    tasks = _label_sources(options.tasks, "TASKS")
    pairs = zip(options.models, options.tasks, strict=True) if options.paired else itertools.product(models, tasks)
    studies = [study for study in STUDIES if study in options.studies]
    runs = [
        SweepRun(models[model], tasks[task], study, {"MODEL": model, "TASK": task})
        for (model, task), study in itertools.product(dict.fromkeys(pairs), studies)
    ]

    # A transfer run reads the other tasks' maps: of its model or, with PAIRED, of any model with its architecture.
    architectures = {label: open_checkpoint(source).config for source, label in models.items()}
    for run, source in itertools.product(runs, repeat=2):
        if (run.study, source.study) != ("transfer", "importance") or source.task == run.task:
            continue
        if source.model == run.model:
            run.map_sources[source.task] = source
        elif options.paired and architectures[source.model] == architectures[run.model]:
            run.map_sources[f"{source.model}_{source.task}"] = source
    return sorted(runs, key=lambda run: run.study == "transfer")


def configure_run(run: SweepRun, sweep: Configuration, root: epath.Path) -> Configuration:
    """Builds a run's configuration, without the maps of `run.map_sources`. This replaces gin's global configuration.

    Args:
        run: The run.
        sweep: Its macros override the study's gin file, and those in the study's scope override both.
        root: The sweep's directory.

    Returns:
        The configuration of the study's command.
    """
    spec, gin_file = STUDIES[run.study]
    preset = parse_config(spec, files=[gin_file], search_paths=sweep.search_paths)
    scope = f"{run.study}/"
    macros = {name: value for name, value in sweep.macros.items() if name in preset.macros}
    macros |= run.sources | {"OUTPUT_DIR": str(root / run.path)}
    macros |= {name.removeprefix(scope): value for name, value in sweep.macros.items() if name.startswith(scope)}
    with run.label_errors():
        configuration = preset.replace_macros(macros)
    return dataclasses.replace(
        configuration,
        user_defined=preset.user_defined | {name.removeprefix(scope) for name in sweep.user_defined},
        extra_statements=sweep.extra_statements,
    )


def _label_sources(sources: Sequence[str], macro: str) -> dict[str, str]:
    """Returns the last two components of each name or path, by source."""
    labels = {source: "_".join(re.findall(r"[\w@-][\w.@-]*", source)[-2:]) or "_" for source in sources}
    if len(set(labels.values())) < len(labels):
        raise UserError(f"Two of {macro} end in the same directory and name. Remove or rename one.")
    return labels
