"""`studies.edit_facts`, against the NumPy reference and transformers."""

import dataclasses

import numpy as np
import pytest

import t5peek
from t5peek.common.errors import UserError
from t5peek.common.input_warnings import InputWarning
from t5peek.common.step_cache import StepCache
from t5peek.data.edits import load_edits
from t5peek.methods.editing import statistics
from t5peek.methods.editing.neurons import NeuronFitter
from t5peek.studies import edit_facts
from t5peek.studies.knowledge_editing.config import EditSettings
from t5peek.studies.knowledge_editing.edit_log import EditLog
from t5peek.studies.knowledge_editing.editing import apply_edits
from t5peek.studies.knowledge_editing.evaluation import Answer, grade_answers
from t5peek.studies.knowledge_editing.plan import plan_edits
from t5peek.studies.knowledge_editing.tokens import build_calibration, tokenize_edit
from tests import reference_t5, tiny
from tests.studies.knowledge_editing.cases import EDITS, QUESTIONS, decode_with_reference, get_weights


@pytest.fixture(scope="module")
def result(model):
    return edit_facts(model, EDITS, layer=0)


def compute_reference_logits(model, question):
    [inputs] = model.text.encode([question])
    return reference_t5.run_forward(get_weights(model), tiny.ONES, inputs, [5, 6], model.config)[0]


def make_plan(model, edits, **settings):
    return plan_edits(model, load_edits(edits), EditLog(), EditSettings.parse_values(settings))


def apply_without_evaluation(model, edits, **values):
    """Returns the edited model and its log. Decoding would compile further programs for each model."""
    settings = EditSettings.parse_values(values)
    return apply_edits(model, make_plan(model, edits), settings.methods[0], 0, settings, StepCache())


def test_edits_hold_in_the_reference_network(model, result):
    expected = [answer for *_, answer in EDITS]
    assert decode_with_reference(result.model, QUESTIONS) == expected
    assert set(decode_with_reference(model, QUESTIONS)).isdisjoint(expected)
    efficacy = result.metrics.set_index("metric").loc["efficacy"]
    assert (efficacy["count"], efficacy["value"]) == (3, 100)
    assert result.failed.empty
    assert (result.changed["before"] != result.changed["after"]).all()


def test_existing_weights_are_unchanged(model, result):
    edited_weights = get_weights(result.model)
    for name, weight in get_weights(model).items():
        np.testing.assert_array_equal(edited_weights[name][tuple(map(slice, weight.shape))], weight)
    assert result.model.parameters - model.parameters == 2 * len(EDITS) * 3 * tiny.CONFIG.d_model


def test_order_of_edits_changes_no_weight(model, result):
    reversed_weights = get_weights(apply_without_evaluation(model, EDITS[::-1])[0])
    for name, weight in get_weights(result.model).items():
        np.testing.assert_array_equal(reversed_weights[name], weight)


def test_removing_an_edit_restores_only_its_question(model, result):
    for edit_id in range(1, len(EDITS) + 1):
        result = edit_facts(result.model, log=result.log, remove=edit_id)
        question = QUESTIONS[edit_id - 1]
        actual = compute_reference_logits(result.model, question)
        np.testing.assert_allclose(actual, compute_reference_logits(model, question), atol=1e-2)
        assert decode_with_reference(result.model, QUESTIONS[edit_id:]) == [edit[2] for edit in EDITS[edit_id:]]
    assert result.model.parameters == model.parameters
    with pytest.raises(UserError, match="not among the model's 0 active edits"):
        edit_facts(result.model, log=result.log, remove=1)


def test_log_of_another_model_removes_nothing(model, result):
    with pytest.raises(UserError, match="does not have the neurons of edit 1"):
        edit_facts(model, log=result.log, remove=1)


def test_model_with_interventions_is_rejected(model):
    with pytest.raises(UserError, match="remove_interventions"):
        edit_facts(model.intervene(mask=t5peek.HeadMask.ones(model.config)), EDITS)


def test_edits_hold_without_a_gated_feed_forward(model):
    weights = {name: weight for name, weight in get_weights(model).items() if "wi_linear" not in name}
    model = tiny.with_weights(model, weights, dataclasses.replace(tiny.CONFIG, gated=False, activation="relu"))
    edited, _ = apply_without_evaluation(model, EDITS[1:])
    assert decode_with_reference(edited, QUESTIONS[1:]) == [answer for *_, answer in EDITS[1:]]


def test_general_text_that_asks_the_edited_question_does_not_weaken_the_gate(model):
    plan = make_plan(model, EDITS[:1])
    [example] = plan.examples.values()
    fitter = NeuronFitter(model, 0, plan.calibration, [example], [], threshold=0.34, max_steps=1)
    expected = fitter.fit_weights(StepCache())["wi"]
    states, owners = fitter._rejected_states
    subject_states = states[owners == 0][example.subject]
    key = subject_states[(subject_states @ expected[0]).argmax()]
    vars(fitter)["_rejected_states"] = np.vstack([states, key]), np.append(owners, -1)
    np.testing.assert_allclose(fitter.fit_weights(StepCache())["wi"], expected)


def test_transformers_gives_the_edited_answers_of_a_compact_model(model, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    mask = t5peek.NeuronMask.ones(model.config)
    mask.encoder_ff[:, 3] = 0
    edited, _ = apply_without_evaluation(t5peek.compact(model, mask), EDITS)
    t5peek.save(edited, tmp_path, format="huggingface")
    reference = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path).eval()
    for inputs, (*_, answer) in zip(model.text.encode(QUESTIONS), EDITS, strict=True):
        output = reference.generate(torch.tensor([inputs]), max_new_tokens=4, use_cache=False)
        assert model.text.decode(output[:, 1:].tolist()) == [answer]


@pytest.mark.parametrize("method", ["memit", "finetune"])
def test_baseline_teaches_the_answer_within_one_matrix(model, method):
    edited, log = apply_without_evaluation(model, EDITS[:1], methods=method, memit_weight=0.0, finetune_limit=2.0)
    source = get_weights(model)
    changes = {name: np.abs(weight - source[name]).max() for name, weight in get_weights(edited).items()}
    name = "encoder/0/feed_forward/wo"
    assert [other for other, change in changes.items() if change] == [name]
    assert method == "memit" or changes[name] <= 2.001 * np.sqrt(np.mean(source[name] ** 2))
    assert decode_with_reference(edited, QUESTIONS[:1]) == [EDITS[0][2]]
    with pytest.raises(UserError, match=f"changed existing weights with {method}"):
        edit_facts(edited, log=log, remove=1)


def test_statistics_are_cached_by_the_weights_that_they_depend_on(model, result, monkeypatch):
    calibration = build_calibration(model.text, [])
    expected = statistics.load_input_statistics(model, calibration, [0])[0]
    monkeypatch.setattr(statistics, "read_sublayer_inputs", lambda *_: pytest.fail("computed"))
    actual = statistics.load_input_statistics(result.model, calibration, [0])[0]
    np.testing.assert_array_equal(actual.mean, expected.mean)
    name = "encoder/0/self_attention/v"
    other_model = model.replace_params({name: get_weights(model)[name][::-1]})
    for arguments in [(other_model, calibration), (model, build_calibration(model.text, [[5, 6, 1]]))]:
        with pytest.raises(pytest.fail.Exception, match="computed"):
            statistics.load_input_statistics(*arguments, [0])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("what is the capital of japan", "japan", "Russia"), "item 4 of the list contradicts item 1 of the list"),
        (("Who is it?", "Japan", "Russia"), "item 4 of the list: the subject 'Japan' is not in"),
        (("Where is Japan?", "Japan", "東京"), "item 4 of the list: the model's vocabulary cannot write"),
    ],
)
def test_invalid_edit_is_rejected_or_skipped(model, edit, message):
    with pytest.raises(UserError, match=message):
        make_plan(model, [*EDITS, edit])
    with pytest.warns(InputWarning, match=message):
        plan = make_plan(model, [*EDITS, edit], skip_invalid=True)
    assert list(plan.edits.values())[-2:] == load_edits(EDITS[1:])


def test_cloze_target_fills_the_sentinel(model):
    example = tokenize_edit(model.text, "The capital of Japan is [MASK].", "Japan", "Europe")
    tokenizer = model.text.tokenizer
    first, second = tokenizer.sentinel_ids[:2]
    assert example.target == (first, *tokenizer.encode_content(["Europe"])[0], second)


def test_locality_questions_exclude_what_is_edited(model):
    row = dict(zip(("question", "subject", "new_answer"), EDITS[0], strict=True))
    plan = make_plan(model, [row | {"other_subject": [QUESTIONS[1], "What is the capital of Peru?"]}, *EDITS[1:]])
    assert [probe.question for probe in plan.probes if probe.kind == "other_subject"] == [
        "What is the capital of Peru?"
    ]
    same_subject = [probe.question for probe in plan.probes if probe.kind == "same_subject" and probe.edit_id == 1]
    assert same_subject
    assert all("Japan" in question and "capital" not in question for question in same_subject)


def test_erasure_counts_only_known_answers(model, result):
    row = {"question": QUESTIONS[0], "subject": "Japan", "old_answer": "Tokyo", "new_answer": None}
    plan = make_plan(model, [row | {"paraphrase": ["a Japan", "b Japan"]}], erased_answer="state")
    plan = dataclasses.replace(plan, probes=plan.probes[:3])
    log = EditLog((result.log.entries[0].model_copy(update={"erased": True}),))
    before = [Answer(text, []) for text in ("tokyo", "Tokyo", "Kyoto")]
    after = [Answer(text, []) for text in ("state", "It is Tokyo.", "state")]
    graded = grade_answers(plan, log, before, after).dropna(subset="metric")
    assert graded[["metric", "success"]].to_numpy().tolist() == [["erasure", True], ["erasure_paraphrase", False]]
