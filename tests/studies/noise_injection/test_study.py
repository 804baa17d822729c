import functools

import numpy as np
import pandas as pd
import pytest

from t5peek import Noise, Site, UserError, studies
from t5peek.data.questions.metrics import is_exact_match
from t5peek.engine.activations import capture_activations
from t5peek.engine.teacher_forcing import run_forward
from t5peek.evaluation.examples import tokenize_questions
from t5peek.nn.sublayers import HEADS, list_sublayers
from t5peek.studies.noise_injection.report import build_report
from tests import reference_t5, tiny

SETTINGS = {
    "sites": ["k", "ff"],
    "absolute_sigmas": [0.3],
    "relative_sigmas": [0.3],
    "noise_seeds": 2,
    "max_answer_tokens": 4,
    "target": "first",
}


@pytest.fixture(scope="module")
def questions(tiny_model):
    return tiny.make_half_correct_questions(tiny_model)


@pytest.fixture(scope="module")
def result(tiny_model, questions):
    return studies.noise(tiny_model, questions, **SETTINGS)


def test_level_is_mean_over_seeds_of_full_decoding(tiny_model, questions, result):
    sites = [Site.in_sublayer(sublayer_id, "k") for sublayer_id in list_sublayers(tiny.CONFIG, HEADS.sublayers)]
    texts = [example.question for example in questions]
    by_seed = []
    for seed in (0, 1):
        interventions = [Noise.at(site, sigma=0.3, seed=seed) for site in sites]
        pairs = zip(tiny_model.answer(texts, interventions=interventions, max_answer_tokens=4), questions, strict=True)
        by_seed.append([is_exact_match(answer, example.answers, questions.normalize) for answer, example in pairs])
    expected = np.mean(by_seed, axis=0)
    level = "scale == 'absolute' and site == 'k' and sigma > 0"
    np.testing.assert_array_equal(result.questions.query(level)["correct"], expected)
    assert 0 < result.table.query(level)["retained"].item() == pytest.approx(expected[::2].mean())
    assert result.table.query("sigma == 0")["exact_match"].tolist() == [50] * 4


def test_clean_rms_excludes_padding(tiny_model, questions, result):
    examples = tokenize_questions(tiny_model, questions, needs_answers=True)
    rms = result.rms.set_index(["sublayer", "layer"])["rms"]
    weights = tiny.make_weights()
    states = [reference_t5.capture_states(weights, tiny.ONES, *example, tiny.CONFIG) for example in examples]
    outputs = np.concatenate([by_site["decoder_ff", 1, "output"] for by_site in states])
    assert rms["decoder_ff", 1] == pytest.approx(np.sqrt(np.mean(outputs**2)), rel=1e-4)
    site = Site("cross", 2, "k")
    keys = []
    for batch in tiny_model.iterate_batches(examples):
        run = functools.partial(run_forward, tiny_model.network, batch)
        keys.extend(np.ravel(capture_activations(run, tiny.CONFIG, [site])[1][site]))
    assert rms["cross", 2] == pytest.approx(np.sqrt(np.mean(np.square(keys)[np.nonzero(keys)])), rel=1e-4)


def test_rescaling_q_against_k_changes_only_absolute_noise(tiny_model, questions, result):
    table = studies.noise(tiny.with_weights(tiny_model, tiny.make_rescaled_weights(8)), questions, **SETTINGS).table
    pd.testing.assert_frame_equal(table.query("scale == 'relative'"), result.table.query("scale == 'relative'"))
    level = "scale == 'absolute' and site == 'k' and sigma > 0"
    assert table.query(level)["retained"].item() < result.table.query(level)["retained"].item()


@pytest.mark.parametrize(
    "values",
    [
        {"sites": ["o"]},
        {"sites": []},
        {"absolute_sigmas": [-1]},
        {"noise_seeds": 0},
        {"absolute_sigmas": [], "relative_sigmas": []},
    ],
)
def test_invalid_setting_is_rejected_by_name(tiny_model, values):
    with pytest.raises(UserError, match=f"^{next(iter(values))} "):
        studies.noise(tiny_model, None, **values)


def test_plot_shows_exact_match_by_scale_and_site(result):
    panels = result.plot().panels
    assert list(panels) == ["absolute", "relative"]
    for scale, axes in panels.items():
        assert [line.get_label() for line in axes.lines] == ["k", "FF output"]
        expected = result.table.loc[result.table["scale"] == scale, ["sigma", "exact_match"]]
        np.testing.assert_allclose(np.concatenate([line.get_xydata() for line in axes.lines]), expected)


def test_report_states_sample_size(result):
    report = build_report(result)
    assert report.sample == "12 known answers of 24 questions"
    assert "Too few known answers for a conclusion: 12" in report.finding
