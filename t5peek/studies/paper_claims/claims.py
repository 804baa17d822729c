"""The paper's claims. Each is a statistic of one study's tables, and a threshold that the statistic must exceed."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import pandas as pd

from t5peek.evaluation.intervals import MIN_SAMPLE_SIZE, Estimate, to_columns
from t5peek.studies.paper_claims import statistics
from t5peek.studies.paper_claims.statistics import Evidence, Tables

# The sources of claims that are not the paper's.
CONTROL = "control"
EXTENSION = "ours"


class Claim(NamedTuple):
    """One row of claims.csv, whose texts are results and must stay unchanged.

    Attributes:
        text: The claim.
        source: A figure, table or section of the paper, `CONTROL` or `EXTENSION`.
        study: The key of `STUDIES` whose tables test it.
        statistic: A description of what `estimate` computes.
        threshold: The claim holds if the statistic is above this.
        estimate: Takes the study's tables, followed by `arguments`.
        arguments: Select the variant of the statistic.
    """

    text: str
    source: str
    study: str
    statistic: str
    threshold: float
    estimate: Callable[..., Evidence | None]
    arguments: tuple[str, ...] = ()


_Q_RATIO = "mean {} in W_q over the largest among the other matrices"
_FRAGILE = "retained at the next most fragile site minus at q, mean over the {} sigmas"
_RESILIENT = "retained at the FF output minus at the best of q, k and v, mean over the {} sigmas"
_OVERLAP = "share of changed predictions that keep a word: decoder {0} minus encoder {0}"
_GAP = "retained by {} minus by {}, mean over rounds"


def _compare_methods(text: str, source: str, study: str, higher: str, lower: str) -> Claim:
    return Claim(text, source, study, _GAP.format(higher, lower), 0, statistics.estimate_retained_gap, (higher, lower))


# fmt: off
CLAIMS = (
    Claim("Almost only W_q gets gradient", "Figure 1", "gradients",
          _Q_RATIO.format("gradient"), 2, statistics.estimate_q_dominance, ("gold", "gradient")),
    Claim("... also when scaled by the weights", CONTROL, "gradients",
          _Q_RATIO.format("scaled gradient"), 2, statistics.estimate_q_dominance, ("gold", "scaled")),
    Claim("... also with answers of the wrong type", "Figure 3", "gradients",
          _Q_RATIO.format("gradient"), 2, statistics.estimate_q_dominance, ("shuffled", "gradient")),
    Claim("Most predictions have the answer's type", "Section 3.1", "gradients",
          "share with the same type, of the answers that have one", 0.5, statistics.estimate_type_agreement),
    Claim("Noise at q does the most harm", "Figure 2", "noise",
          _FRAGILE.format("absolute"), 0, statistics.estimate_q_fragility, ("absolute",)),
    Claim("... also at equal relative noise", CONTROL, "noise",
          _FRAGILE.format("relative"), 0, statistics.estimate_q_fragility, ("relative",)),
    Claim("Noise at the FF output does the least harm", "Figure 2", "noise",
          _RESILIENT.format("absolute"), 0, statistics.estimate_ff_resilience, ("absolute",)),
    Claim("... also at equal relative noise there", CONTROL, "noise",
          _RESILIENT.format("relative"), 0, statistics.estimate_ff_resilience, ("relative",)),
    Claim("Throughout fine-tuning, almost only W_q gets gradient", "Section 3.1", "finetune",
          _Q_RATIO.format("gradient") + ", at the step where that is least", 2,
          statistics.estimate_q_dominance_in_training),
    Claim("Fine-tuning moves gradient from decoder to encoder", "Section 3.1", "finetune",
          "the lesser of decoder over encoder W_q at the first mapped step, and the reverse at the last", 1,
          statistics.estimate_gradient_shift),
    Claim("Encoder heads find the entity, decoder heads spell it", "Table 2", "roles",
          _OVERLAP.format("heads"), 0, statistics.estimate_overlap_gap, ("decoder", "encoder")),
    Claim("The FF layers follow the same trend", "Table 2", "roles",
          _OVERLAP.format("FF"), 0, statistics.estimate_overlap_gap, ("decoder_ff", "encoder_ff")),
    Claim("A traced fact is recalled in the encoder, not the decoder", "Section 3.2", "trace",
          "recovered by the best encoder FF output minus by the best decoder FF output", 0,
          statistics.estimate_encoder_recall),
    _compare_methods("Knowledge is uneven: losing top heads hurts more than random", "Figure 8", "mif",
                     "random", "grad_avg"),
    _compare_methods("norm finds important heads better than grad_avg", "Figure 8", "mif", "grad_avg", "norm"),
    _compare_methods("Least important first, grad_avg beats random", "Figure 6", "lif", "grad_avg", "random"),
    _compare_methods("grad_avg beats attn", "Figure 6", "lif", "grad_avg", "attn"),
    _compare_methods("grad_avg beats norm", "Figure 6", "lif", "grad_avg", "norm"),
    _compare_methods("Local sorting beats global", "Figure 6", "lif", "grad_avg", "grad_avg_global"),
    Claim("Layer normalisation hurts, except with 64 or more heads a layer", "Figures 6 and 7", "lif",
          _GAP.format("grad_avg", "grad_avg_ln") + "; the reverse from 64 heads", 0,
          statistics.estimate_normalization_gap),
    Claim("Heads that matter for one dataset matter for the others", "Figure 10", "transfer",
          _GAP.format("random", "the least harmful saved map"), 0, statistics.estimate_transfer_gap),
    Claim("Like entity types are stored in like places", "Figure 12", "importance",
          "mean KL between types of different families (place, number, time) over that within one", 1,
          statistics.estimate_type_separation),
    Claim("FF layers hold no facts", "Section 4", "neurons",
          "retained after the last round of random neurons", 0.9,
          statistics.estimate_final_retained, ("random_neurons",)),
    _compare_methods("At equal parameters, random neurons matter less than heads", CONTROL, "neurons",
                     "random_neurons", "random_heads"),
    _compare_methods("... also the least important ones, by fisher", CONTROL, "neurons",
                     "fisher_neurons", "fisher_heads"),
    Claim("A refit keeps 90% of known answers to the last round", EXTENSION, "compress",
          "retained after the last round of unique_refit", 0.9, statistics.estimate_final_retained, ("unique_refit",)),
)
# fmt: on


def decide_verdict(evidence: Evidence | None, threshold: float) -> str:
    """Returns "holds", "fails", "inconclusive" or "not tested", from the interval of `evidence` and `threshold`."""
    if evidence is None:
        return "not tested"
    _, low, high = evidence.estimate
    # If all resamples agree, as when every answer is lost at every site, their interval is no bound.
    if evidence.question_count < MIN_SAMPLE_SIZE or not low < high:
        return "inconclusive"
    if low > threshold:
        return "holds"
    return "fails" if high <= threshold else "inconclusive"


def evaluate_claims(study_tables: Mapping[str, Tables]) -> pd.DataFrame:
    """Tests every claim on one model and task.

    Args:
        study_tables: The result tables of the studies that were run, by study and then by file name.

    Returns:
        One row for each claim, with `claim`, `source`, `study`, `statistic`, `threshold`, `value`, its 95% interval
        `value_low` and `value_high`, the number of `questions`, and `verdict`.
    """
    rows = []
    for claim in CLAIMS:
        evidence = claim.estimate(study_tables[claim.study], *claim.arguments) if claim.study in study_tables else None
        question_count, estimate = evidence or Evidence(0, Estimate())
        row: dict[str, object] = {"claim": claim.text, "source": claim.source, "study": claim.study}
        row |= {"statistic": claim.statistic, "threshold": claim.threshold, **to_columns({"value": estimate})}
        rows.append(row | {"questions": question_count, "verdict": decide_verdict(evidence, claim.threshold)})
    return pd.DataFrame(rows)
