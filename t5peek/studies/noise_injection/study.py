"""Answer quality under noise at q, k, v or the feed-forward output (the paper's Figure 2)."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from t5peek.common.progress import logger
from t5peek.common.settings import expand_settings
from t5peek.common.step_cache import StepCache
from t5peek.data import QuestionSource, load_questions
from t5peek.engine.batching import get_lengths
from t5peek.engine.measurement_hooks import SquareSum
from t5peek.engine.model import Model, check_model
from t5peek.evaluation.coverage import check_coverage
from t5peek.evaluation.evaluator import Evaluator, select_known_questions
from t5peek.evaluation.intervals import to_columns
from t5peek.evaluation.metric_values import MetricValues
from t5peek.evaluation.metrics import EXACT_MATCH, get_task_metric
from t5peek.evaluation.task_defaults import resolve_settings
from t5peek.methods.measurement import Measurement
from t5peek.nn.config import STACKS
from t5peek.nn.hooks import Site
from t5peek.nn.interventions import Noise
from t5peek.nn.sublayers import HEADS, NEURONS, list_sublayers
from t5peek.nn.units import get_unit_indices
from t5peek.studies.noise_injection.config import NoiseSettings

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# For each item of the setting `sites`: the kind of sublayer, and the site's name in it.
_SITES = {"q": (HEADS, "q"), "k": (HEADS, "k"), "v": (HEADS, "v"), "ff": (NEURONS, "output")}


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class NoiseResult:
    """The result of `noise`.

    Attributes:
        table: One row for each `scale` (absolute or relative), `site` and `sigma`; sigma 0 is the clean model. It has
            the task's metric (0 to 100), such as `exact_match`, and `retained` as means over the seeds with 95%
            intervals; the metric's extremes over the seeds, in `NAME_min` and `NAME_max`; and the count `known`.
        rms: The clean `rms` of each `site`, `sublayer` and `layer`.
        questions: One row for each row of `table` and each `example`. `known` is whether the clean model is correct,
            and `correct` is the fraction of the seeds under which the answer is. Under another metric than exact
            match, `known` is a clean score above 0, and a column with the metric's name replaces `correct`.
    """

    table: pd.DataFrame
    rms: pd.DataFrame
    questions: pd.DataFrame

    def plot(self) -> "Figure":
        """Returns the curves of the task's metric against sigma."""
        from t5peek.studies.noise_injection.plots import plot_noise_curves

        return plot_noise_curves(self.table)

    def __repr__(self) -> str:
        return repr(
            self.table[["scale", "site", "sigma", get_task_metric(self.table.columns).name, "retained", "known"]]
        )


@expand_settings(NoiseSettings)
def noise(
    model: Model, questions: QuestionSource, *, step_cache: StepCache | None = None, settings: NoiseSettings
) -> NoiseResult:
    """Adds N(0, sigma) to one site at a time, in all layers, and grades the model's answers.

    Args:
        model: The result of `t5peek.load`.
        questions: Anything that `t5peek.questions` accepts, with answers unless the metric is agreement.
        step_cache: Stores finished steps. By default nothing is stored.

    Returns:
        The accuracy at each noise level.
    """
    check_model(model)
    questions = load_questions(questions)
    step_cache = step_cache or StepCache()
    settings = resolve_settings(settings, model.text, questions)
    check_coverage(model.text, questions, settings, needs_answers=True)
    if settings.only_known:
        questions = select_known_questions(model, questions, settings, step_cache)
    evaluator = Evaluator(model, questions, settings, step_cache, "evaluate")
    is_exact = evaluator.metric is EXACT_MATCH
    if settings.only_known and is_exact:
        clean = MetricValues.from_exact_matches(np.ones(len(questions), bool))
    else:
        clean = evaluator.measure_baseline()
    score_column = "correct" if is_exact else evaluator.metric.name
    clean_rms = _measure_clean_rms(model, evaluator, settings.sites)

    def grade_under_noise(scale: str, name: str, sigma: float, seed: int) -> MetricValues:
        interventions = [
            Noise.at(site, sigma=sigma * rms if scale == "relative" else sigma, seed=seed)
            for site, rms in clean_rms[name].items()
        ]
        return evaluator.measure_model(f"{scale}-{name}-{sigma}-seed{seed}", interventions=interventions)

    rows, question_tables = [], []
    seeds = settings.derive_seeds(settings.noise_seeds)
    scales = {"absolute": settings.absolute_sigmas, "relative": settings.relative_sigmas}
    for (scale, sigmas), name in itertools.product(scales.items(), settings.sites):
        if not sigmas:
            continue
        for sigma in [0.0, *sorted(sigmas)]:
            by_seed = [grade_under_noise(scale, name, sigma, seed) for seed in seeds] if sigma else [clean]
            mean = MetricValues.average(by_seed)
            level = {"scale": scale, "site": name, "sigma": sigma}
            rows.append(level | _summarize_level(by_seed, clean, is_baseline=not sigma))
            columns = {"example": questions.source_indices, "known": clean.is_known, score_column: mean.by_question}
            question_tables.append(pd.DataFrame(level | columns))
            if sigma:
                logger.info(f"{name}, {scale} sigma {sigma:g}: {mean.describe_retained(clean)}")
    rms_rows = [(name, site.sublayer, site.layer, rms) for name in clean_rms for site, rms in clean_rms[name].items()]
    return NoiseResult(
        table=pd.DataFrame(rows),
        rms=pd.DataFrame(rms_rows, columns=["site", "sublayer", "layer", "rms"]),
        questions=pd.concat(question_tables, ignore_index=True),
    )


def _summarize_level(by_seed: Sequence[MetricValues], clean: MetricValues, *, is_baseline: bool) -> dict[str, float]:
    """Returns the statistics of one row of `NoiseResult.table`."""
    mean = MetricValues.average(by_seed)
    name = clean.metric.name
    estimates = {
        name: mean.estimate().scale_by(100),
        "retained": mean.estimate_retained(clean, is_baseline=is_baseline),
    }
    seed_values = [100 * values.value for values in by_seed]
    extremes = {f"{name}_min": min(seed_values), f"{name}_max": max(seed_values)}
    return to_columns(estimates) | extremes | {"known": int(clean.is_known.sum())}


def _measure_clean_rms(model: Model, evaluator: Evaluator, names: Sequence[str]) -> dict[str, dict[Site, float]]:
    """Returns the RMS over all tokens and features, teacher-forced on the targets, of the sites of each of `names`."""
    config = model.config
    measurements = {
        name: Measurement(unit_kind.sublayers, {site_name: SquareSum()}, lambda outputs: outputs[0][:, None])
        for name, (unit_kind, site_name) in _SITES.items()
        if name in names
    }
    sums = evaluator.run_pass("rms", evaluator.examples, measurements=measurements).sums
    token_counts = dict(zip(STACKS, get_lengths(evaluator.examples).sum(axis=0), strict=True))
    rms: dict[str, dict[Site, float]] = {name: {} for name in names}
    for name in names:
        unit_kind, site_name = _SITES[name]
        for sublayer_id, total in zip(list_sublayers(config, unit_kind.sublayers), sums[name].flat, strict=True):
            site = Site.in_sublayer(sublayer_id, site_name)
            unit_count = len(get_unit_indices(config, model.retained_units, sublayer_id))
            width = max(unit_count * config.d_kv, 1) if unit_kind is HEADS else config.d_model
            rms[name][site] = float(np.sqrt(total / (token_counts[site.token_stack] * width)))
    return rms
