import numpy as np
import pandas as pd
import pytest

import t5peek
from t5peek import UserError, studies
from t5peek.common.step_cache import StepCache
from t5peek.data.questions.metrics import is_exact_match
from t5peek.evaluation.splits import hold_out_questions
from t5peek.studies.pruning import pruner
from t5peek.studies.pruning.config import PruneSettings
from tests import tiny


def run_pruning(model, questions, **settings):
    return studies.prune(model, questions, max_answer_tokens=4, **settings)


def get_active_heads(mask):
    return np.concatenate([mask.encoder, mask.decoder, mask.cross]).ravel() > 0


def assert_same_masks(actual, expected):
    np.testing.assert_array_equal(get_active_heads(actual), get_active_heads(expected))


class RecordingStepCache(StepCache):
    def __init__(self):
        self.phases = {}

    def get_or_compute(self, name, compute, *, phase):
        assert name not in self.phases
        self.phases[name] = phase
        return compute()


def mask_next_heads(model, questions, mask, fraction, *, order, sorting, normalize):
    """Edits `mask` as one round of pruning does."""
    heads = studies.importance(model, questions, mask=mask).table.assign(is_active=get_active_heads(mask), all=0)
    if normalize:
        squares = heads["score"] ** 2 * heads["is_active"]
        heads["score"] /= np.sqrt(squares.groupby(np.arange(64) // 8).transform("sum"))
    for _, pool in heads.groupby("attention" if sorting == "local" else "all"):
        count = round(fraction * len(pool)) - (~pool["is_active"]).sum()
        for head in pool[pool["is_active"]].sort_values("score", ascending=order == "least").head(count).itertuples():
            getattr(mask, head.attention)[head.layer, head.head] = 0


@pytest.mark.parametrize(("order", "sorting", "normalize"), [("most", "local", False), ("least", "global", True)])
def test_loop_matches_one_written_with_the_public_calls(tiny_model, questions, order, sorting, normalize):
    ranking = {"order": order, "sorting": sorting, "normalize": normalize}
    result = run_pruning(tiny_model, questions, methods=["grad_avg"], max_pruned=0.3, **ranking)
    assert result.table["round"].tolist() == [0, 1, 2, 3]
    assert not result.is_held_out
    mask = t5peek.HeadMask.ones(tiny.CONFIG)
    for index, row in enumerate(result.table.itertuples()):
        if index:
            mask_next_heads(tiny_model, questions, mask, index * 0.1, **ranking)
        assert_same_masks(result.mask("grad_avg", index), mask)
        answers = tiny_model.answer([example.question for example in questions], mask=mask, max_answer_tokens=4)
        assert result.predictions[result.predictions["round"] == index]["prediction"].tolist() == answers
        pairs = zip(answers, questions, strict=True)
        is_correct = np.array([is_exact_match(text, example.answers, questions.normalize) for text, example in pairs])
        is_masked = ~get_active_heads(mask)
        assert (row.pruned, row.fraction) == (is_masked.sum(), is_masked.mean())
        assert (row.exact_match, row.retained) == pytest.approx((100 * is_correct.mean(), is_correct[::2].mean()))
        assert row.empty == pytest.approx(answers.count("") / len(answers))


def test_random_is_the_mean_and_range_of_its_seeds_and_differences_are_paired(tiny_model, questions):
    result = run_pruning(tiny_model, questions, methods=["random", "norm"], max_pruned=0.1, seed=5)
    first_round = result.predictions.query("round == 1")
    by_seed = 100 * first_round.query("method == 'random'").groupby("seed")["correct"].mean()
    assert by_seed.index.tolist() == [500, 501, 502]
    assert by_seed.nunique() > 1
    row = result.table.query("method == 'random' and round == 1").iloc[0]
    actual = row[["exact_match_min", "exact_match", "exact_match_max"]].tolist()
    assert actual == pytest.approx(by_seed.agg(["min", "mean", "max"]).tolist())
    pair = result.differences.query("metric == 'exact_match'").iloc[0]
    assert (pair["method"], pair["baseline"]) == ("norm", "random")
    expected = 100 * first_round.query("method == 'norm'")["correct"].mean() - by_seed.mean()
    assert pair["difference"] == pytest.approx(expected)
    with pytest.raises(UserError, match="no round 2 of 'random' with seed 501"):
        result.mask("random", 2, seed=501)


def test_methods_share_round_0_and_scoring_shares_the_evaluation_pass(tiny_model, questions):
    step_cache = RecordingStepCache()
    run_pruning(tiny_model, questions, methods=["attn", "grad_avg", "norm"], max_pruned=0.2, step_cache=step_cache)
    later_rounds = 3 * ["scoring and answering", "answering"]
    assert list(step_cache.phases.values()) == ["choosing targets", "scoring and answering", *later_rounds]


def test_curve_stops_at_its_first_round_below_the_threshold(tiny_model, questions):
    settings = {"methods": ["grad_avg"], "order": "least", "step": 0.05, "max_pruned": 1.0}
    complete = run_pruning(tiny_model, questions, **settings).table
    assert complete["fraction"].iloc[-1] == 1  # layers without heads still run
    stopped = run_pruning(tiny_model, questions, stop_below=0.5, **settings).table
    last_round = (complete["exact_match"] < 0.5 * complete["exact_match"][0]).idxmax()
    assert 1 < last_round < 20
    pd.testing.assert_frame_equal(stopped, complete[: last_round + 1])


def test_question_order_changes_nothing(tiny_model, questions):
    forward = run_pruning(tiny_model, questions, max_pruned=0.2)
    backward = run_pruning(tiny_model, questions[::-1], max_pruned=0.2)
    pd.testing.assert_frame_equal(forward.table, backward.table)
    pd.testing.assert_frame_equal(forward.heads, backward.heads, check_exact=True)


def test_fisher_is_evaluated_on_held_out_questions(tiny_model, questions):
    result = run_pruning(tiny_model, questions, methods=["fisher", "norm"], max_pruned=0.1)
    assert result.is_held_out
    assert len(result.scored) == len(result.evaluated) == 12
    assert {*result.scored, *result.evaluated} == set(questions)
    expected = studies.importance(tiny_model, result.scored, methods=["fisher", "norm"], max_answer_tokens=4).table
    np.testing.assert_allclose(result.heads["score"], expected["score"], rtol=1e-6)

    def select_fitted(evaluated, requested=None, seed=0):
        return list(hold_out_questions(tiny_model.text, evaluated, requested, seed=seed, setting="")[1])

    assert set(select_fitted(questions[::-1])) == set(result.scored) != set(select_fitted(questions, seed=1))
    assert select_fitted(questions[:5], questions[3:9]) == list(questions[5:9])
    with pytest.raises(UserError, match="score_questions has only evaluated ones"):
        run_pruning(tiny_model, questions, score_questions=questions[:3], methods=["fisher"])


def test_retained_is_split_by_whether_the_scoring_questions_have_the_answer(tiny_model, questions):
    seen_answer = questions[0].target
    settings = {"methods": ["norm"], "order": "least", "max_pruned": 0.1}
    result = run_pruning(tiny_model, questions, score_questions=[("Other?", seen_answer)], **settings)
    is_retained = result.predictions.query("round == 1")["correct"].to_numpy()[::2]
    is_seen = np.array([example.target == seen_answer for example in questions[::2]])
    actual = result.table.loc[1, ["retained_seen", "retained_unseen"]].tolist()
    assert actual == pytest.approx([is_retained[is_seen].mean(), is_retained[~is_seen].mean()])


def test_least_first_runs_both_normalizations_when_layers_have_many_heads(tiny_model, questions, monkeypatch):
    settings = {"methods": ["norm"], "order": "least", "max_pruned": 0.2}
    raw = run_pruning(tiny_model, questions, normalize=False, **settings).mask("norm", 2)
    normalized = run_pruning(tiny_model, questions, normalize=True, **settings).mask("norm", 2)
    assert not np.array_equal(get_active_heads(raw), get_active_heads(normalized))
    monkeypatch.setattr(pruner, "MANY_HEADS", 8)
    result = run_pruning(tiny_model, questions, **settings)
    assert_same_masks(result.mask("norm", 2), raw)
    assert_same_masks(result.mask("norm_ln", 2), normalized)


def test_model_without_correct_answers_has_curves_but_no_threshold(tiny_model, questions):
    table = run_pruning(tiny_model, questions[1::2], methods=["norm", "random"], max_pruned=0.1).table
    assert table["retained"].isna().all()
    assert table["target_log_prob"].notna().all()
    with pytest.raises(UserError, match=r"answers none of these 12 .* stop_below=None"):
        run_pruning(tiny_model, questions[1::2], methods=["norm"], stop_below=0.9)


@pytest.mark.parametrize(
    ("name", "value"),
    [("step", 10), ("step", 0), ("max_pruned", "half"), ("order", "first"), ("stop_below", 90), ("random_seeds", 0)],
)
def test_invalid_setting_is_rejected_by_name(name, value):
    with pytest.raises(UserError, match=f"^{name} must be"):
        PruneSettings.parse_values({name: value})


def test_suffixes_give_the_curves_of_the_same_settings(tiny_model, questions):
    settings = {"order": "least", "max_pruned": 0.2}
    result = run_pruning(tiny_model, questions, methods=["norm", "norm_global_ln", "norm"], **settings)
    assert len(result.table) == 6  # a repeated method gets one curve
    expected = run_pruning(tiny_model, questions, methods=["norm"], sorting="global", normalize=True, **settings)
    assert_same_masks(result.mask("norm_global_ln", 2), expected.mask("norm", 2))
    assert not np.array_equal(get_active_heads(result.mask("norm", 2)), get_active_heads(expected.mask("norm", 2)))
    for name in ("norm_local_global", "norm_", "normal", "norm_twice"):
        with pytest.raises(UserError, match="may end in"):
            PruneSettings.parse_values({"methods": [name]})


def test_substeps_mask_as_smaller_steps_do(tiny_model, questions):
    expected = run_pruning(tiny_model, questions, methods=["norm"], step=0.125, max_pruned=0.5)
    actual = run_pruning(tiny_model, questions, methods=["norm"], step=0.25, substeps=2, max_pruned=0.5)
    for index in (1, 2):
        assert_same_masks(actual.mask("norm", index), expected.mask("norm", 2 * index))


def test_saved_map_ranks_by_its_fixed_scores(tiny_model, questions):
    saved = studies.importance(tiny_model, questions, methods=["norm"]).table
    result = run_pruning(tiny_model, questions, methods=["norm_fixed"], maps={"a/b": saved[::-1]}, step=0.25)
    is_top_half = saved.groupby("attention")["score"].rank(pct=True).to_numpy() > 0.5
    for name in ("norm_fixed", "map_a/b"):
        np.testing.assert_array_equal(get_active_heads(result.mask(name, 2)), ~is_top_half)
    for misshapen in (saved[saved["head"] < 4], pd.concat([saved, saved]), saved.assign(layer=saved["layer"] + 1)):
        with pytest.raises(UserError, match="same shape"):
            run_pruning(tiny_model, questions, maps={"other": misshapen})


def test_neuron_curve_removes_as_many_parameters_as_the_head_curve(tiny_model, questions):
    result = run_pruning(tiny_model, questions, methods=["norm", "norm_neurons"], sorting="global", step=0.25)
    removed = {
        (row.method, row.round): tiny_model.parameters - result.model(row.method, row.round).parameters
        for row in result.table.itertuples()
    }
    assert list(removed.values()) == result.table["parameters"].tolist()
    for index in (1, 2):
        assert removed["norm_neurons", index] == pytest.approx(removed["norm", index], abs=3 * tiny.CONFIG.d_model)
    texts = [example.question for example in questions]
    expected = tiny_model.answer(texts, mask=result.mask("norm_neurons", 1), max_answer_tokens=4)
    assert result.predictions.query("method == 'norm_neurons' and round == 1")["prediction"].tolist() == expected


def test_only_known_gives_the_same_retained(tiny_model, questions):
    settings = {"methods": ["norm"], "order": "least", "max_pruned": 0.2}
    expected = run_pruning(tiny_model, questions, **settings)
    actual = run_pruning(tiny_model, questions, only_known=True, **settings)
    assert list(actual.evaluated) == list(questions[::2])
    pd.testing.assert_series_equal(actual.table["retained"], expected.table["retained"])


def test_oversized_refit_is_rejected_before_any_step(tiny_model, questions, monkeypatch):
    monkeypatch.setattr(pruner, "MAX_REFIT_FEATURES", 32)
    step_cache = RecordingStepCache()
    with pytest.raises(UserError, match=r"refit 40 features .* refit_ff=False"):
        run_pruning(tiny_model, questions, methods=["norm_refit"], refit_ff=True, step_cache=step_cache)
    assert not step_cache.phases
