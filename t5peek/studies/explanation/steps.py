"""Computes the stored steps of one question."""

from typing import NamedTuple

import numpy as np
from scipy import special

from t5peek.common.errors import UserError
from t5peek.common.step_cache import Arrays, StepCache
from t5peek.engine.batching import TokenizedExample
from t5peek.engine.model import Model
from t5peek.methods.attribution.components import Component, list_outputs, list_stream_states, parse_receivers
from t5peek.methods.attribution.direct import attribute_directly
from t5peek.methods.attribution.patching import PairPatcher
from t5peek.methods.attribution.paths import list_senders, patch_paths
from t5peek.methods.attribution.token_attribution import attribute_to_tokens
from t5peek.methods.contrast_pairs import MIN_METRIC_GAP, ContrastPair
from t5peek.nn.config import T5Config
from t5peek.studies.explanation.config import ExplanationSettings
from t5peek.studies.explanation.pairs import ExplainedQuestion


class Sweep(NamedTuple):
    """One patching experiment.

    Attributes:
        key: Of its metrics in the step `patching`.
        method: One of `ExplanationSettings.methods`.
        receiver: For path patching, one of `ExplanationSettings.receivers`.
        components: Those that are patched, one at a time.
    """

    key: str
    method: str
    receiver: str | None
    components: list[Component]


class Explanation(NamedTuple):
    """The steps of one question.

    Attributes:
        question: What was explained.
        direct: The top predictions and the direct logit attribution.
        tokens: The token attribution.
        patching: The metrics `clean` and `corrupted`, and each `Sweep`'s if those differ. Empty if nothing was patched.
    """

    question: ExplainedQuestion
    direct: Arrays
    tokens: Arrays
    patching: Arrays

    @property
    def is_patched(self) -> bool:
        """Whether there is a corrupted question, and it changes the metric."""
        return bool(self.patching) and _has_gap(self.patching)


def list_sweeps(config: T5Config, pair: ContrastPair, settings: ExplanationSettings) -> list[Sweep]:
    """Returns the experiments that `settings` ask for on `pair`, in a model with `config`."""
    states = list_stream_states(config, {"encoder": len(pair.corrupted), "decoder": max(map(len, pair.targets))})
    sweeps = []
    for method in settings.methods:
        if method == "path":
            for index, receiver in enumerate(settings.receivers):
                senders = list_senders(config, parse_receivers(receiver, config))
                sweeps.append(Sweep(f"path {index}", method, receiver, senders))
        else:
            sweeps.append(Sweep(method, method, None, [*list_outputs(config), *states]))
    return sweeps


def explain_question(
    model: Model, question: ExplainedQuestion, settings: ExplanationSettings, step_cache: StepCache
) -> Explanation:
    """Returns the steps of `question` in `model` under `settings`, from `step_cache` where it has them."""

    def get_step(name: str, phase: str) -> Arrays:
        def compute_step() -> Arrays:
            arrays = _STEP_FUNCTIONS[name](model, question, settings)
            if not all(np.isfinite(values).all() for values in arrays.values()):
                raise UserError(
                    f"The {phase} of {question.question!r:.80} is not finite. Check the weights and any interventions."
                )
            return arrays

        return step_cache.get_or_compute(f"{name}-{question.index}", compute_step, phase=phase)

    return Explanation(
        question=question,
        direct=get_step("direct", "logit attribution"),
        tokens=get_step("tokens", "token attribution"),
        patching=get_step("patching", "patching") if question.pair.corrupted else {},
    )


def _compute_direct_step(model: Model, question: ExplainedQuestion, settings: ExplanationSettings) -> Arrays:
    answer = question.pair.answer
    example = TokenizedExample(question.pair.clean, answer)
    logits, attribution = attribute_directly(model, example, question.key_position, question.contrast_ids)
    log_probs = special.log_softmax(logits.astype(float), axis=-1)
    top_ids = np.argsort(-log_probs, kind="stable")[:, : settings.top_k]
    return {
        "top_ids": top_ids,
        "top_log_probs": np.take_along_axis(log_probs, top_ids, axis=-1),
        "answer_log_probs": log_probs[range(len(answer)), answer],
        "explained_logits": attribution.explained_logits,
        "components": attribution.components,
        "input_tokens": attribution.input_tokens,
        "attention": attribution.attention,
        "neurons": attribution.neurons,
        "neuron_activations": attribution.neuron_activations,
    }


def _compute_token_step(model: Model, question: ExplainedQuestion, settings: ExplanationSettings) -> Arrays:
    attribution = attribute_to_tokens(
        model, question.pair, tolerance=settings.integration_tolerance, max_steps=settings.max_integration_steps
    )
    return {
        "gradient_x_input": attribution.gradient_x_input,
        "integrated_gradients": attribution.integrated_gradients,
        "metric": np.array(attribution.metric),
        "baseline_metric": np.array(attribution.baseline_metric),
        "step_count": np.array(attribution.step_count),
        "is_converged": np.array(attribution.is_converged),
    }


def _compute_patching_step(model: Model, question: ExplainedQuestion, settings: ExplanationSettings) -> Arrays:
    patcher = PairPatcher(model, question.pair)
    arrays = {"clean": np.array(patcher.clean.metric), "corrupted": np.array(patcher.corrupted.metric)}
    if not _has_gap(arrays):
        return arrays
    for key, method, receiver, components in list_sweeps(model.config, question.pair, settings):
        if receiver is not None:
            arrays[key] = patch_paths(patcher, components, parse_receivers(receiver, model.config))
        elif method == "attribution":
            arrays[key] = patcher.estimate_components(components)
        else:
            arrays[key] = patcher.patch_components([[component] for component in components])
    return arrays


def _has_gap(patching: Arrays) -> bool:
    return bool(abs(patching["clean"] - patching["corrupted"]) >= MIN_METRIC_GAP)


_STEP_FUNCTIONS = {"direct": _compute_direct_step, "tokens": _compute_token_step, "patching": _compute_patching_step}
