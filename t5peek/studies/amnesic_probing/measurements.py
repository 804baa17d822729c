"""Probes, erases and evaluates one dataset. The arrays of each `measure_*` function are one stored step."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from t5peek.common.arguments import spell_setting
from t5peek.common.errors import UserError
from t5peek.common.step_cache import Arrays
from t5peek.methods.erasure import Eraser, Moments, States, compute_moments, create_random_eraser, fit_inlp, fit_leace
from t5peek.studies.amnesic_probing.config import AmnesicSettings
from t5peek.studies.amnesic_probing.datasets import FIT, HELD_OUT, TEST, ProbingDataset, WordProbingDataset
from t5peek.studies.amnesic_probing.probes import predict_with_probe

_MIN_SPLIT_SIZE = 5


class Property:
    """One property of a dataset's items, with the erasers and the probe for it.

    Args:
        labels: A column of `ProbingDataset.labels`.
        items: `ProbingDataset.items`.

    Attributes:
        name: The column's name.
        codes: `[items]`, indices into `label_names`; -1 for an item without a label.
        label_names: The distinct labels, sorted.
        splits: The indices of the labelled items, by split.

    Raises:
        UserError: A split has too few labelled items, or `FIT` has only one label.
    """

    def __init__(self, labels: pd.Series, items: pd.DataFrame) -> None:
        self.name = str(labels.name)
        self.codes, self.label_names = pd.factorize(labels, sort=True)
        self.splits = [np.flatnonzero((items["split"] == split) & (self.codes >= 0)) for split in (FIT, HELD_OUT, TEST)]
        if min(map(len, self.splits)) < _MIN_SPLIT_SIZE or len(set(self.codes[self.splits[FIT]])) < 2:
            raise UserError(
                f"{self.name} has too few labelled sentences or questions, or only one label, to fit an eraser and "
                f"test it on others. Give more, raise {spell_setting('limit')} or {spell_setting('words')}, or leave "
                f"it out of {spell_setting('properties')}."
            )

    def compute_moments(self, states: States) -> Moments:
        """Returns the moments of the `FIT` rows of `states`, `[items, d_model]`."""
        return compute_moments(states[self.splits[FIT]], self.codes[self.splits[FIT]])

    def fit_eraser(self, method: str, states: States, moments: Moments) -> Eraser:
        """Returns the eraser `method` for `states`, `[items, d_model]`, and their `moments`."""
        if method == "leace":
            return fit_leace(moments)
        return fit_inlp(moments, states[self.splits[HELD_OUT]], self.codes[self.splits[HELD_OUT]])

    def grade_probe(self, states: States, item_indices: np.ndarray | None = None) -> np.ndarray:
        """Returns which `TEST` items a probe labels correctly. `states` are those of `item_indices`, or all items."""
        train, test = self.splits[HELD_OUT], self.splits[TEST]
        train_states, test_states = (
            states[items if item_indices is None else np.searchsorted(item_indices, items)] for items in (train, test)
        )
        return predict_with_probe(train_states, self.codes[train], test_states) == self.codes[test]


def _add_rand_controls(erasers: Sequence[Eraser], seed: int) -> list[Eraser]:
    return [variant for eraser in erasers for variant in (eraser, create_random_eraser(eraser, seed))]


def get_variant_indices(eraser_index: int) -> list[int]:
    """Returns the rows of a step's `right` for the clean model, the eraser `eraser_index` and its Rand control."""
    return [0, 1 + 2 * eraser_index, 2 + 2 * eraser_index]


def measure_main_layer(dataset: ProbingDataset, concept: Property, layer: str, settings: AmnesicSettings) -> Arrays:
    """Erases one property at one layer by each method.

    Args:
        dataset: The items.
        concept: The property to erase.
        layer: Where to erase and probe.
        settings: The methods, the seed and the selectivity control's steps.

    Returns:
        `probes`, `[1 + methods, test items]`, before and after each erasure; `directions`, `[methods]`; the removed
        `variance`, `[variants - 1]`; `right` and `divergences`, `[variants, evaluated items]`; and `tuned`,
        `[methods, 2, evaluated items]`, the selectivity control with and without the labels, or NaN.
    """
    states = dataset.get_states(layer)
    moments = concept.compute_moments(states)
    erasers = [concept.fit_eraser(method, states, moments) for method in settings.methods]
    variants = _add_rand_controls(erasers, settings.seed)
    tuned = np.full((len(erasers), 2, dataset.is_evaluated.sum()), np.nan)
    if isinstance(dataset, WordProbingDataset) and settings.selectivity_steps:
        outcome = dataset.evaluate_erasers(layer, variants, keep_final_states=True)
        for index, final_states in enumerate(outcome.final_states[::2]):
            # With constant labels, any recovered accuracy is due to the tuning alone.
            tuned[index] = [
                dataset.run_selectivity_control(
                    final_states, labels, step_count=settings.selectivity_steps, seed=settings.seed
                )
                for labels in (concept.codes + 1, np.zeros_like(concept.codes))
            ]
    else:
        outcome = dataset.evaluate_erasers(layer, variants)
    return {
        "probes": np.array([concept.grade_probe(states), *(concept.grade_probe(eraser(states)) for eraser in erasers)]),
        "directions": np.array([eraser.direction_count for eraser in erasers]),
        "variance": np.array([moments.compute_removed_variance(eraser) for eraser in variants]),
        "right": outcome.is_correct,
        "divergences": outcome.divergences,
        "tuned": tuned,
    }


def measure_grid_layer(
    dataset: WordProbingDataset, concepts: Sequence[Property], layers: Sequence[str], settings: AmnesicSettings
) -> Arrays:
    """Erases each property at one layer, and probes there and at later layers. All properties share the batches.

    Args:
        dataset: The words.
        concepts: The properties to erase, one at a time.
        layers: The layer to erase at, followed by the later ones.
        settings: The seed, and the method, which is the first of `methods`.

    Returns:
        `probes`, `[properties, 1 + layers]`, the accuracy before erasure and then at each layer; `directions`,
        `[properties]`; and `right`, `[variants, evaluated items]`.
    """
    layer, *later_layers = layers
    states = dataset.get_states(layer)
    erasers = [concept.fit_eraser(settings.methods[0], states, concept.compute_moments(states)) for concept in concepts]
    outcome = dataset.evaluate_erasers(layer, _add_rand_controls(erasers, settings.seed), later_layers)
    unfitted = np.flatnonzero(dataset.items["split"] != FIT)
    accuracies = []
    for concept, eraser, later_states in zip(concepts, erasers, outcome.later_states[::2], strict=True):
        probed_states = [states[unfitted], eraser(states[unfitted]), *later_states]
        accuracies.append([concept.grade_probe(probed, unfitted).mean() for probed in probed_states])
    return {
        "probes": np.array(accuracies),
        "directions": np.array([eraser.direction_count for eraser in erasers]),
        "right": outcome.is_correct,
    }
