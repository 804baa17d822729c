"""Activation patching of every head, for one pair of questions."""

import numpy as np
import pandas as pd

from t5peek.common.errors import UserError
from t5peek.engine.exploration.token_rows import TextOrIds, is_single_row, tokenize_inputs, tokenize_targets
from t5peek.engine.model import Model, check_model
from t5peek.methods.attribution.components import list_outputs
from t5peek.methods.attribution.patching import PairPatcher
from t5peek.methods.contrast_pairs import MIN_METRIC_GAP, ContrastPair, normalize_metric
from t5peek.nn.hooks import Interventions
from t5peek.nn.masks import Mask


def patch_heads(
    model: Model,
    question: TextOrIds,
    corrupted_question: TextOrIds,
    answer: TextOrIds,
    contrast: TextOrIds | None = None,
    *,
    mask: Mask | None = None,
    interventions: Interventions = (),
) -> pd.DataFrame:
    """Runs the corrupted question once for each head, with that head's output from the clean question.

    Args:
        model: The result of `t5peek.load`.
        question: The clean question: text, which is put in the model's prompt, or token ids.
        corrupted_question: Likewise, of any length. Tokens are aligned by the common prefix and suffix.
        answer: Text or token ids. The metric is its teacher-forced log-probability.
        contrast: Another answer, whose log-probability is subtracted.
        mask: A `HeadMask`, a `NeuronMask` or their product, for every run.
        interventions: A `(Site, Hook)` pair or a list of them, applied after `mask`.

    Returns:
        One row for each `sublayer`, `layer` and `head`, with the `metric` and the fraction that is `recovered`: 0 is
        the corrupted run's metric and 1 is the clean run's.

    Raises:
        UserError: The two runs have almost the same metric.
    """
    check_model(model)
    model = model.intervene(mask=mask, interventions=interventions)
    answers = [answer] if contrast is None else [answer, contrast]
    if not all(map(is_single_row, [question, corrupted_question, *answers])):
        raise UserError("patch_heads takes one text or one row of ids in each argument. For many, use explain_answer.")
    inputs = [tokenize_inputs(model, text)[0] for text in (question, corrupted_question)]
    targets = [tokenize_targets(model, text, 1)[0] for text in answers]
    length = max(map(len, inputs)) + max(map(len, targets))
    model.memory_planner.check_fits_in_memory(length)  # two runs' activations are kept, as for a backward pass

    patcher = PairPatcher(model, ContrastPair(*inputs, *targets))
    clean, corrupted = patcher.clean.metric, patcher.corrupted.metric
    if not np.isfinite([clean, corrupted]).all():
        raise UserError("The model's logits are not finite. Check the weights, the mask and any interventions.")
    if abs(clean - corrupted) < MIN_METRIC_GAP:
        raise UserError(
            f"corrupted_question changes the metric by less than {MIN_METRIC_GAP}, so there is nothing to recover. "
            "Change a word that the answer depends on."
        )
    heads = [component for component in list_outputs(model.config) if component.head is not None]
    metrics = patcher.patch_components([[head] for head in heads])
    rows = [(site.sublayer, site.layer, head) for site, head, _ in heads]
    table = pd.DataFrame(rows, columns=["sublayer", "layer", "head"])
    return table.assign(metric=metrics, recovered=normalize_metric(metrics, clean=clean, corrupted=corrupted))
