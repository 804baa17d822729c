import dataclasses

import numpy as np
import pytest

import t5peek
from t5peek import ActivationPatch, MeanAblation, ResampleAblation, Site, UserError
from t5peek.engine.batching import TokenizedExample
from tests import reference_t5, tiny

WEIGHTS = tiny.make_weights()
ENCODER_HEAD, CROSS_HEAD = Site("encoder", 0, "head"), Site("cross", 1, "head")
QUESTIONS = tiny.make_examples(5, seed=3)
MAX_TOKENS = 6


def assert_equals_reference(model, interventions, create_edit, masks=tiny.ONES):
    """Compares teacher forcing and decoding with the reference network, under `create_edit(row)` for each row."""
    log_probs = model.run(QUESTIONS, interventions=interventions).log_probs
    prompts = [TokenizedExample(example.inputs) for example in QUESTIONS]
    answers = model.run(prompts, interventions=interventions, max_answer_tokens=MAX_TOKENS).answers
    for row, example in enumerate(QUESTIONS):
        edit = create_edit(row)
        expected = reference_t5.compute_log_prob(WEIGHTS, masks, *example, tiny.CONFIG, edit=edit)
        assert abs(expected - reference_t5.compute_log_prob(WEIGHTS, masks, *example, tiny.CONFIG)) > 1e-3
        assert log_probs[row] == pytest.approx(expected, abs=1e-4)
        answer = model.text.special_ids.truncate_at_eos(answers[row])
        logits, _ = reference_t5.run_forward(WEIGHTS, masks, example.inputs, answer, tiny.CONFIG, edit=edit)
        assert logits.argmax(axis=-1).tolist() == answer


def capture_states(example):
    return reference_t5.capture_states(WEIGHTS, tiny.ONES, *example, tiny.CONFIG)


def test_patch_gives_each_question_its_own_source(tiny_model, examples, cache):
    def create_edit(row):
        source = capture_states(examples[row])

        def edit(site, value):
            if site == ENCODER_HEAD:
                value[[0, -1], 2] = source[site][[-1, 1], 2]
            elif site == CROSS_HEAD:
                length = min(len(value), len(source[site]))
                value[:length, [1, 6]] = source[site][:length, [1, 6]]
            return value

        return edit

    patches = [
        ActivationPatch.at(ENCODER_HEAD, cache, heads=2, positions=[0, -1], source_positions=[-1, 1]),
        ActivationPatch.at("decoder_blocks.1.cross_attn.hook_z", cache, heads=[1, 6]),
    ]
    assert_equals_reference(tiny_model, patches, create_edit)


def test_mean_ablation_on_a_compact_model(tiny_model, examples, cache):
    hidden = Site("encoder_ff", 1, "hidden")
    states = list(map(capture_states, examples))
    means = {site: np.concatenate([state[site] for state in states]).mean(axis=0) for site in (hidden, CROSS_HEAD)}

    def edit(site, value):
        if site == hidden:
            value[-1, :20] = means[site][:20]
        elif site == CROSS_HEAD:
            value[1:3, [1, 6]] = means[site][[1, 6]]
        return value

    mask = t5peek.HeadMask.ones(tiny.CONFIG)
    mask.cross[:, [0, 3, 4]] = 0
    ablations = [
        MeanAblation.at(hidden, cache, neurons=range(20), positions=-1),
        MeanAblation.at(CROSS_HEAD, cache, heads=[1, 3, 6], positions=[1, 2]),
    ]
    assert_equals_reference(t5peek.compact(tiny_model, mask), ablations, lambda row: edit, mask.factors)


def test_resample_ablation_takes_one_donor_at_every_site(tiny_model, examples, cache):
    ablations = [ResampleAblation.at(site, cache, heads=[1, 6], seed=2) for site in (ENCODER_HEAD, CROSS_HEAD)]

    def create_edit(row):
        donor = capture_states(examples[int(ablations[0][1].choose_donors(QUESTIONS[row].seed))])

        def edit(site, value):
            if site in (ENCODER_HEAD, CROSS_HEAD):
                value[:, [1, 6]] = donor[site][np.arange(len(value)) % len(donor[site])][:, [1, 6]]
            return value

        return edit

    assert_equals_reference(tiny_model, ablations, create_edit)


def test_donors_are_uniform_and_independent_of_order(cache):
    _, hook = ResampleAblation.at(CROSS_HEAD, cache)
    seeds = np.array([example.seed for example in tiny.make_examples(2000, seed=1)])
    donors = np.asarray(hook.choose_donors(seeds))
    assert np.bincount(donors) == pytest.approx(400, abs=70)
    reordered = dataclasses.replace(hook, donor_seeds=hook.donor_seeds[::-1])
    np.testing.assert_array_equal(4 - reordered.choose_donors(seeds), donors)
    assert (dataclasses.replace(hook, seed=np.uint32(1)).choose_donors(seeds) == donors).mean() < 0.25
    own_seeds = np.tile(hook.donor_seeds, (400, 1))
    assert (hook.choose_donors(own_seeds) != np.arange(2000) % 5).all()


def test_patching_everything_restores_the_source_and_nothing_changes_nothing(tiny_model):
    clean, corrupted, target = [5, 6, 7, 8, 1], [5, 9, 9, 8, 1], [20, 21, 22, 1]
    expected, cache = tiny_model.run_with_cache(clean, target)
    baseline = tiny_model.run_with_hooks(corrupted, target)
    assert np.abs(expected - baseline).max() > 0.1
    for names in (("v", "pattern"), ("v", "scores")):
        sites = [site for site in cache if site.sublayer == "cross" and site.name in names]
        for heads, logits in ((None, expected), ([], baseline)):
            patches = [ActivationPatch.at(site, cache[site], heads=heads) for site in sites]
            np.testing.assert_allclose(
                tiny_model.logits([corrupted], [target], interventions=patches), logits, atol=1e-4
            )


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda cache: MeanAblation.at(CROSS_HEAD, cache, heads=8), "from 0 to 7"),
        (lambda cache: MeanAblation.at(CROSS_HEAD, cache, heads=[True]), "must be an index"),
        (lambda cache: MeanAblation.at(CROSS_HEAD, cache, neurons=0), "no axis of neurons"),
        (lambda cache: MeanAblation.at(CROSS_HEAD, cache, positions=-1), "cannot be negative"),
        (lambda cache: MeanAblation.at(ENCODER_HEAD, cache, positions=3), "question 1 has only 3 tokens"),
        (lambda cache: MeanAblation.at(Site("cross", 0, "pattern"), cache), "keys differ"),
        (lambda cache: ResampleAblation.at(CROSS_HEAD, cache[CROSS_HEAD]), "must be the cache"),
        (lambda cache: ActivationPatch.at(ENCODER_HEAD, cache), "Give positions"),
        (lambda cache: ActivationPatch.at(Site("cross", 0, "pattern"), cache), "same number of keys"),
        (lambda cache: ActivationPatch.at(ENCODER_HEAD, cache, positions=20), "source . has only"),
        (lambda cache: ActivationPatch.at(ENCODER_HEAD, cache, source_positions=0), "Give positions too"),
        (lambda cache: ActivationPatch.at(CROSS_HEAD, cache[CROSS_HEAD][:2]), "2 examples, and there are 5"),
        (lambda cache: ActivationPatch.at(CROSS_HEAD, cache), "Questions 1 and 2 are the same"),
    ],
)
def test_invalid_interventions_are_refused(tiny_model, cache, create, message):
    with pytest.raises(UserError, match=message):
        tiny_model.run_with_hooks([[5, 6, 1]] * 5, [[7, 1]] * 5, interventions=create(cache))
