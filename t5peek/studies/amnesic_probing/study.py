"""Whether a model uses a property that can be read from its states (Elazar, Ravfogel, Jacovi and Goldberg 2021)."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from t5peek.common.arguments import spell_setting
from t5peek.common.errors import NoCorrectAnswersError, UserError
from t5peek.common.input_warnings import warn_about_input
from t5peek.common.progress import logger
from t5peek.common.settings import expand_settings
from t5peek.common.step_cache import Arrays, StepCache
from t5peek.data import DEMO_TASK, QuestionSource, Treebank, load_questions, load_treebanks
from t5peek.data.entities import assign_types
from t5peek.engine.model import Model, check_model
from t5peek.evaluation.coverage import check_coverage, check_texts
from t5peek.evaluation.intervals import compute_wilson_interval
from t5peek.evaluation.task_defaults import resolve_settings
from t5peek.studies.amnesic_probing import tables
from t5peek.studies.amnesic_probing.config import DEFAULT_SENTENCE_MODEL, LAST_LAYER, AmnesicSettings
from t5peek.studies.amnesic_probing.datasets import (
    ProbingDataset,
    QuestionProbingDataset,
    WordProbingDataset,
    list_supported_modes,
)
from t5peek.studies.amnesic_probing.layer_names import list_grid_layers
from t5peek.studies.amnesic_probing.measurements import Property, measure_grid_layer, measure_main_layer
from t5peek.tokenization.tokenizer import Tokenizer

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PILOT_WORDS = 400  # a quarter of which are evaluated


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class AmnesicResult:
    """The result of `amnesic`. Rates are from 0 to 100, and `_low` and `_high` columns are their 95% intervals.

    Attributes:
        table: One row for each `mode`, `property` and `method`, with its `verdict`. `probe` and `probe_erased` are the
            probe's accuracy before and after erasure. `accuracy`, `erased` and `rand` are the model's when clean, under
            the eraser and under the Rand control, and `effect` is `rand` minus `erased`.
        labels: The model's accuracies and the effect for each `label`.
        layers: The same after erasing at each `layer` of the grid, by the first method.
        grid: The `probe` accuracy at the layer `probed_at` after erasing at `erased_at`, which may be "nowhere".
    """

    table: pd.DataFrame
    labels: pd.DataFrame
    layers: pd.DataFrame
    grid: pd.DataFrame

    def plot(self) -> "Figure":
        """Returns the model's accuracy when clean, under each eraser and under its Rand control."""
        from t5peek.studies.amnesic_probing.plots import plot_accuracies

        return plot_accuracies(self.table)

    def __repr__(self) -> str:
        columns = ["mode", "property", "method", "probe", "probe_erased", "accuracy", "erased", "rand", "verdict"]
        return repr(self.table[columns])


@expand_settings(AmnesicSettings)
def amnesic(
    model: Model,
    sentences: Sequence[Treebank] | None = None,
    questions: QuestionSource = None,
    *,
    step_cache: StepCache | None = None,
    settings: AmnesicSettings,
) -> AmnesicResult:
    """Erases each property from the model's states, and measures the accuracy that this costs.

    With neither `sentences` nor `questions`, it runs on the built-in ones.

    Args:
        model: The result of `t5peek.load`.
        sentences: The result of `t5peek.treebanks`. Each property of their words is erased.
        questions: Anything that `t5peek.questions` accepts. Their answer type is erased.
        step_cache: Stores finished steps. By default nothing is stored.

    Returns:
        The probe and model accuracies, with a verdict for each property.

    Raises:
        UserError: A layer does not exist, a property has too few labelled items, or no mode is accurate enough.
    """
    check_model(model)
    step_cache = step_cache or StepCache()
    if sentences is None and questions is None:
        sentences = load_treebanks()
        questions = DEMO_TASK
    treebanks = [sentences] if isinstance(sentences, Treebank) else list(sentences or ())
    if not all(isinstance(treebank, Treebank) for treebank in treebanks):
        raise UserError("sentences must be the result of t5peek.treebanks.")
    grid_layers = list_grid_layers(settings, model.config)
    runner = _StepRunner(settings, step_cache)
    datasets = _iterate_datasets(model, treebanks, questions, grid_layers, settings, step_cache)
    for index, dataset in enumerate(datasets):
        concepts = [Property(dataset.labels[name], dataset.items) for name in dataset.labels]
        for concept_index, concept in enumerate(concepts):
            runner.run_main_layer(f"erase-{index}-{concept_index}", dataset, concept)
        if isinstance(dataset, WordProbingDataset):
            for start in range(len(grid_layers)):
                runner.run_grid_layer(f"grid-{index}-{start}", dataset, concepts, grid_layers[start:])
    return AmnesicResult(**{name: pd.DataFrame(rows) for name, rows in runner.rows.items()})


def check_words(tokenizer: Tokenizer, treebank: Treebank) -> None:
    """Warns about the words of `treebank` that `tokenizer` cannot encode. Raises `UserError` if that is most."""
    words = [word for sentence in treebank.sentences for word in sentence.words]
    check_texts(tokenizer, words, f"words labelled with {', '.join(treebank.properties)}")


class _StepRunner:
    """Runs stored steps, and collects their table rows in `rows`, by field of `AmnesicResult`."""

    def __init__(self, settings: AmnesicSettings, step_cache: StepCache) -> None:
        self._settings = settings
        self._step_cache = step_cache
        self.rows: dict[str, list[tables.Row]] = {"table": [], "labels": [], "layers": [], "grid": []}

    def run_main_layer(self, name: str, dataset: ProbingDataset, concept: Property) -> None:
        settings = self._settings
        layer = settings.layer if isinstance(dataset, WordProbingDataset) else settings.question_layer
        compute = functools.partial(measure_main_layer, dataset, concept, layer, settings)
        step = self._step_cache.get_or_compute(name, compute, phase="erasing")
        for index, method in enumerate(settings.methods):
            keys = {"mode": dataset.mode, "property": concept.name, "layer": layer, "method": method}
            main_row = keys | tables.build_main_row(dataset, concept, step, index)
            self.rows["table"].append(main_row)
            self.rows["labels"] += [keys | row for row in tables.iterate_label_rows(dataset, concept, step, index)]
            logger.info(f"{dataset.mode}, {concept.name}, {method}: {main_row['verdict']}")

    def run_grid_layer(
        self, name: str, dataset: WordProbingDataset, concepts: list[Property], layers: list[str]
    ) -> None:
        compute = functools.partial(measure_grid_layer, dataset, concepts, layers, self._settings)
        step = self._step_cache.get_or_compute(name, compute, phase="grid")
        cells = [("nowhere", layers[0]), *((layers[0], layer) for layer in layers)]
        for index, concept in enumerate(concepts):
            keys = {"mode": dataset.mode, "property": concept.name, "method": self._settings.methods[0]}
            layer_row = tables.build_layer_row(dataset, concept, step, index)
            self.rows["layers"].append(keys | {"layer": layers[0]} | layer_row)
            for (erased_at, probed_at), accuracy in zip(cells, 100 * step["probes"][index], strict=True):
                self.rows["grid"].append(keys | {"erased_at": erased_at, "probed_at": probed_at, "probe": accuracy})


def _iterate_datasets(
    model: Model,
    treebanks: Sequence[Treebank],
    questions: QuestionSource,
    grid_layers: list[str],
    settings: AmnesicSettings,
    step_cache: StepCache,
) -> Iterator[ProbingDataset]:
    """Yields one at a time, since each holds its states. Questions come first, so that their errors show early."""
    for treebank in treebanks:
        check_words(model.text.required_tokenizer, treebank)
    modes = settings.modes or list_supported_modes(model.text.required_tokenizer)
    pairs: list[tuple[str, Treebank]] = list(itertools.product(modes, treebanks))
    if settings.modes is None:
        pairs = _drop_inaccurate_modes(model, pairs, settings.seed, step_cache, may_drop_all=questions is not None)
    if questions is not None:
        questions = assign_types(load_questions(questions), settings.spacy)
        settings = resolve_settings(settings, model.text, questions)
        check_coverage(model.text, questions, settings, needs_answers=True)
        yield QuestionProbingDataset(model, questions, settings)
    layers = list(dict.fromkeys([settings.layer, *grid_layers]))
    for mode, treebank in pairs:
        yield WordProbingDataset(model, treebank, mode, layers, max_words=settings.words, seed=settings.seed)


def _drop_inaccurate_modes(
    model: Model, pairs: list[tuple[str, Treebank]], seed: int, step_cache: StepCache, *, may_drop_all: bool
) -> list[tuple[str, Treebank]]:
    """Keeps each mode and treebank unless a small sample shows that the clean model is too inaccurate for a verdict."""

    def grade_sample(mode: str, treebank: Treebank) -> Arrays:
        dataset = WordProbingDataset(model, treebank, mode, [LAST_LAYER], max_words=_PILOT_WORDS, seed=seed)
        if not dataset.is_evaluated.any():
            return {"correct": np.zeros(0, bool)}
        return {"correct": dataset.evaluate_erasers(LAST_LAYER, []).is_correct[0]}

    accurate_pairs, reasons = [], []
    for index, (mode, treebank) in enumerate(pairs):
        compute = functools.partial(grade_sample, mode, treebank)
        is_correct = step_cache.get_or_compute(f"pilot-{index}", compute, phase="pilot")["correct"]
        min_accuracy = tables.MIN_ACCURACY[mode]
        if 100 * compute_wilson_interval(is_correct).high < min_accuracy:
            reasons.append(
                f"The {mode} mode is skipped for {', '.join(treebank.properties)}: {is_correct.sum()} of "
                f"{len(is_correct)} sample words are predicted correctly, and a verdict needs {min_accuracy}%."
            )
        else:
            accurate_pairs.append((mode, treebank))
    remedy = (
        f"Use a pretrained T5 such as {DEFAULT_SENTENCE_MODEL}, or name the mode in {spell_setting('modes')} to run it "
        "regardless"
    )
    if reasons and not accurate_pairs and not may_drop_all:
        raise NoCorrectAnswersError(f"{' '.join(reasons)} {remedy}.")
    for reason in reasons:
        warn_about_input(f"{reason} {remedy}.")
    return accurate_pairs
