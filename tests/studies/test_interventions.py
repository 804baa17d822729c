"""The studies' keywords `mask` and `interventions`. tests/engine checks that every path applies standing hooks."""

import inspect

import numpy as np
import pandas as pd
import pytest

import t5peek
from t5peek import studies
from t5peek.data.corpus.reader import DEMO_CORPUS
from t5peek.nn.network import T5
from t5peek.nn.sublayers import HEADS, NEURONS, list_sublayers
from tests import tiny

MASK = t5peek.HeadMask.ones(tiny.CONFIG)
MASK.encoder[0, :4] = MASK.encoder[1, 4:] = 0
NEURON_FACTOR = np.float32(0.5)
ENCODER_FF = list_sublayers(tiny.CONFIG, NEURONS.sublayers[:1])
INTERVENTIONS = [(t5peek.Site.in_sublayer(layer, "hidden"), t5peek.Scale(NEURON_FACTOR)) for layer in ENCODER_FF]
SHORT = {"max_answer_tokens": 4}
ROWS = [("Who is it?", "it"), ("Who is Ann?", "a"), ("What is it?", "the"), ("What is Ann?", "of")]

# These studies compare with the unmodified model. The others' baseline is the modified one.
COMPARING_STUDIES = {
    "answer": lambda model, questions, **hooks: studies.answer(model, questions, **SHORT, **hooks),
    "importance": lambda model, questions, **hooks: studies.importance(
        model, questions, methods=["norm"], target="first", **hooks
    ),
}
OTHER_STUDIES = {
    "prune": lambda study, **hooks: study(ROWS, **hooks),
    "roles": lambda study, **hooks: study(ROWS, **hooks),
    "gradients": lambda study, **hooks: study(ROWS, type_shuffle=False, type_agreement=False, **hooks),
    "noise": lambda study, **hooks: study(ROWS, **hooks),
    "trace": lambda study, **hooks: study("Who is it?", subject="it", **hooks),
    "finetune": lambda study, **hooks: study(ROWS, **hooks),
    "amnesic": lambda study, **hooks: study(t5peek.treebanks(properties=["pos"]), words=100, **hooks),
    "consistency": lambda study, **hooks: study(t5peek.relations(names=["continent"], limit=14), **hooks),
    "causal": lambda study, **hooks: study(t5peek.relations(names=["continent"], limit=14), DEMO_CORPUS, **hooks),
    "explain_answer": lambda study, **hooks: study("Who is it?", **hooks),
    "find_circuit": lambda study, **hooks: study(pair_count=4, **hooks),
}


class ForwardPassError(Exception):
    """Ends a study at its first forward pass, before anything is compiled. Its argument is the network."""


@pytest.fixture(scope="module")
def scaled_model(tiny_model):
    weights = tiny.make_weights()
    return tiny_model.replace_params({ff.output_matrix: weights[ff.output_matrix] * NEURON_FACTOR for ff in ENCODER_FF})


@pytest.fixture(scope="module")
def zeroed_model(scaled_model):
    weights = tiny.make_weights()
    names = [f"{sublayer_id.weight_prefix}/v" for sublayer_id in list_sublayers(tiny.CONFIG, HEADS.sublayers[:1])]
    pairs = zip(names, MASK.encoder, strict=True)
    return scaled_model.replace_params({name: weights[name] * factors[:, None, None] for name, factors in pairs})


@pytest.fixture(scope="module")
def questions(zeroed_model):
    return tiny.make_half_correct_questions(zeroed_model, 12)


@pytest.mark.parametrize("name", COMPARING_STUDIES)
def test_study_equals_that_of_the_model_with_edited_weights(tiny_model, zeroed_model, questions, name):
    run_study = COMPARING_STUDIES[name]
    actual = run_study(tiny_model, questions, mask=MASK, interventions=INTERVENTIONS).table
    pd.testing.assert_frame_equal(actual, run_study(zeroed_model, questions).table, rtol=1e-3, atol=1e-4)
    with pytest.raises(AssertionError):
        pd.testing.assert_frame_equal(actual, run_study(tiny_model, questions).table, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("name", OTHER_STUDIES)
def test_study_runs_a_network_with_standing_hooks(tiny_model, monkeypatch, name):
    def raise_network(network, *_):
        raise ForwardPassError(network)

    def run_study(*arguments, **keywords):
        return getattr(studies, name)(tiny_model, *arguments, **keywords)

    monkeypatch.setattr(T5, "embed", raise_network)
    with pytest.raises(ForwardPassError) as error:
        OTHER_STUDIES[name](run_study, mask=MASK, interventions=INTERVENTIONS)
    hooks = error.value.args[0].standing_hooks["encoder_block", 1]
    assert [hook.factors.tolist() for hook in hooks["encoder", "head"]] == [MASK.encoder[1].tolist()]
    assert [hook.factors for hook in hooks["encoder_ff", "hidden"]] == [NEURON_FACTOR]


def test_pruning_a_masked_model_equals_pruning_the_compact_one(tiny_model, scaled_model, questions):
    options = {"methods": ["norm"], "step": 0.25, "max_pruned": 0.25, "target": "first", **SHORT}
    actual = studies.prune(tiny_model, questions, mask=MASK, interventions=INTERVENTIONS, **options).table
    expected = studies.prune(t5peek.compact(scaled_model, MASK), questions, **options).table
    assert actual["pruned"][0] == 8
    columns = ["pruned", "exact_match", "target_log_prob"]
    pd.testing.assert_frame_equal(actual[columns], expected[columns], rtol=1e-4)


def test_agreement_compares_with_the_answers_without_interventions(tiny_model, scaled_model, questions):
    result = studies.answer(tiny_model, questions, interventions=INTERVENTIONS, metrics=["agreement"], **SHORT)
    original, scaled = (studies.answer(model, questions, **SHORT).table for model in (tiny_model, scaled_model))
    assert result.table["agreement"].tolist() == (original["prediction"] == scaled["prediction"]).tolist()
    assert not result.table["agreement"].all()


@pytest.mark.parametrize("name", sorted(set(studies.__all__) - {"score_predictions"}))
def test_every_study_documents_both_keywords(name):
    study = getattr(studies, name)
    for keyword in ("mask", "interventions"):
        assert keyword in inspect.signature(study).parameters
        assert study.__doc__.count(f"\n    {keyword}: ") == 1
