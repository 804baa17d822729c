"""Mean and resample ablation of masks, against the NumPy reference network."""

import functools

import numpy as np
import pytest

import t5peek
from t5peek import Site, UserError, studies
from t5peek.engine.batching import TokenizedExample
from t5peek.methods import ablation as ablation_module
from t5peek.methods.ablation import Ablator, measure_replacements
from t5peek.nn.sublayers import HEADS, NEURONS
from tests import reference_t5, tiny

WEIGHTS = {name: value.astype(float) for name, value in tiny.make_weights().items()}
EXAMPLES = tiny.make_examples(5)
STATES = [reference_t5.capture_states(WEIGHTS, tiny.ONES, *example, tiny.CONFIG) for example in EXAMPLES]
MASK = tiny.make_head_mask() * tiny.make_neuron_mask()


def create_ablator(model, ablation, examples=EXAMPLES, seed=0):
    return Ablator(model, ablation, lambda kind: measure_replacements(model, ablation, kind, examples, seed))


def run_ablated(model, ablation, mask=MASK, seed=0):
    mask, interventions = create_ablator(model, ablation, seed=seed).convert_mask(mask)
    return model.run(EXAMPLES, mask=mask, interventions=interventions, max_answer_tokens=4)


def get_mean(site, _length):
    return np.concatenate([states[site] for states in STATES]).mean(axis=0)


def get_donor_values(donor, site, length):
    return STATES[donor][site][np.arange(length) % len(STATES[donor][site])]


def build_edit(get_replacement, mask=MASK):
    def replace_units(site, value):
        sublayer, layer, name = site
        if name not in ("head", "hidden") or sublayer not in mask.factors:
            return value
        is_kept = mask.factors[sublayer][layer].reshape(-1, *[1] * (value.ndim - 2)) == 1
        return np.where(is_kept, value, get_replacement(site, len(value)))

    return replace_units


def score_reference(example, edit):
    return reference_t5.compute_log_prob(WEIGHTS, tiny.ONES, *example, tiny.CONFIG, edit=edit)


def decode_reference(inputs, edit):
    answer = []
    while len(answer) < 4 and tiny.EOS_ID not in answer:
        logits, _ = reference_t5.run_forward(WEIGHTS, tiny.ONES, inputs, [*answer, 0], tiny.CONFIG, edit=edit)
        answer.append(int(logits[-1].argmax()))
    return answer + [0] * (4 - len(answer))


def test_mean_ablation_matches_reference_in_scoring_and_generation(tiny_model):
    mask = tiny.make_head_mask()  # as in the studies below, whose programs this shares
    outputs = run_ablated(tiny_model, "mean", mask)
    edit = build_edit(get_mean, mask)
    np.testing.assert_allclose(outputs.log_probs, [score_reference(example, edit) for example in EXAMPLES], rtol=1e-4)
    assert outputs.answers.tolist() == [decode_reference(example.inputs, edit) for example in EXAMPLES]


def test_resample_ablation_takes_every_unit_from_one_other_example(tiny_model):
    edits = [build_edit(functools.partial(get_donor_values, donor)) for donor in range(5)]
    candidates = np.array([[score_reference(example, edit) for edit in edits] for example in EXAMPLES])
    donors_by_seed = []
    for seed in (0, 1):
        outputs = run_ablated(tiny_model, "resample", seed=seed)
        rows, donors = np.nonzero(np.isclose(candidates, outputs.log_probs[:, None], rtol=1e-5))
        assert rows.tolist() == list(range(5))
        assert (donors != rows).all()
        assert outputs.answers.tolist() == [decode_reference(EXAMPLES[row].inputs, edits[donors[row]]) for row in rows]
        donors_by_seed.append(donors.tolist())
    assert donors_by_seed[0] != donors_by_seed[1]


def test_donors_are_distinct_independent_of_order_and_bounded(tiny_model, monkeypatch):
    def list_donors(examples):
        return measure_replacements(tiny_model, "resample", HEADS, examples, 0)["cross 0 donor_seeds"].tolist()

    examples = list({tuple(example.inputs): example for example in tiny.make_examples(45)}.values())
    donors = list_donors(examples + examples)
    assert len(set(map(tuple, donors))) == len(donors) == 32
    assert list_donors(examples[::-1]) == donors
    monkeypatch.setattr(ablation_module, "_MAX_DONOR_BYTES", 40_000)
    arrays = measure_replacements(tiny_model, "resample", HEADS, examples, 0)
    assert 25_000 < sum(values.nbytes for key, values in arrays.items() if key.endswith("values")) <= 40_000
    with pytest.raises(UserError, match="two different scoring questions"):
        list_donors([EXAMPLES[0], TokenizedExample(EXAMPLES[0].inputs, [5, 1])])


def test_compact_model_has_the_means_of_the_masked_model(tiny_model):
    mask = t5peek.NeuronMask.ones(tiny.CONFIG)
    mask.encoder_ff[:, ::2] = 0
    actual = measure_replacements(t5peek.compact(tiny_model, mask), "mean", NEURONS, EXAMPLES, 0)
    expected = np.where(mask.encoder_ff[0], get_mean(("encoder_ff", 0, "hidden"), 0), 0)
    np.testing.assert_allclose(actual["encoder_ff 0 mean"], expected, atol=1e-5)


def test_studies_apply_the_same_ablation(tiny_model):
    questions = tiny.to_questions(EXAMPLES)
    options = {"ablation": "mean", "max_answer_tokens": 4}
    result = studies.prune(tiny_model, questions, methods=["grad_avg"], step=0.25, order="least", **options)
    mask = result.mask("grad_avg", 1)
    log_probs = [score_reference(example, build_edit(get_mean, mask)) for example in EXAMPLES]
    assert result.table["target_log_prob"][1] == pytest.approx(np.mean(log_probs), rel=1e-4)
    hooks = result.build_interventions("grad_avg", 1)
    np.testing.assert_allclose(tiny_model.run(EXAMPLES, interventions=hooks).log_probs, log_probs, rtol=1e-4)

    predictions = studies.answer(tiny_model, questions, mask=mask, **options).table["prediction"]
    assert predictions.tolist() == result.predictions.query("round == 1")["prediction"].tolist()

    # Round 2 masks the heads that have the lowest scores under round 1's ablation.
    scores = studies.importance(tiny_model, questions, mask=mask, **options).table["score"]
    heads = result.heads.assign(score=scores).query("pruned_round.isna() or pruned_round == 2")
    for _, pool in heads.groupby("attention"):
        assert pool.dropna()["score"].max() < pool[pool["pruned_round"].isna()]["score"].min()
    assert not np.allclose(scores, studies.importance(tiny_model, questions, mask=mask).table["score"], rtol=0.01)
    with pytest.raises(UserError, match="cannot apply ablation='mean'"):
        result.model("grad_avg", 1)


def test_roles_ablates_to_the_means_of_the_scoring_questions(tiny_model):
    questions = tiny.make_half_correct_questions(tiny_model, 8)
    options = {"roles": ["cross"], "step": 1, "drop": 1, "ablation": "mean", "max_answer_tokens": 4}
    result = studies.roles(tiny_model, questions, score_questions=tiny.to_questions(EXAMPLES), **options)
    scores = studies.importance(tiny_model, tiny.to_questions(EXAMPLES)).table.query("attention == 'cross'")["score"]
    mask = t5peek.HeadMask.ones(tiny.CONFIG)
    mask.cross.flat[np.argsort(scores.to_numpy())[: result.table["pruned"][0]]] = 0
    inputs = tiny_model.text.encode_questions([question.question for question in questions])
    answers = [decode_reference(ids, build_edit(get_mean, mask)) for ids in inputs]
    assert result.predictions["after"].tolist() == tiny_model.text.decode(answers)


@pytest.mark.parametrize(
    ("study", "keywords", "message"),
    [
        ("prune", {"methods": ["grad_avg_refit"], "ablation": "mean"}, "needs ablation=zero, not mean"),
        ("prune", {"methods": ["unique"], "ablation": "resample"}, "needs ablation=zero, not resample"),
        ("importance", {"methods": ["unique"], "ablation": "mean", "mask": MASK}, "needs ablation=zero"),
        ("answer", {"ablation": "mean"}, "Give mask="),
        ("answer", {"ablation": "median", "mask": MASK}, "must be one of zero, mean, resample"),
        (
            "prune",
            {"methods": ["norm_refit"], "interventions": t5peek.Noise.at(Site("cross", 0, "output"), sigma=1)},
            "A refit needs each sublayer's output",
        ),
    ],
)
def test_unsupported_combination_is_rejected(tiny_model, study, keywords, message):
    with pytest.raises(UserError, match=message):
        getattr(studies, study)(tiny_model, tiny.to_questions(EXAMPLES), **keywords)
