import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t5peek import UserError
from t5peek.checkpoints import open_checkpoint, read_tokenizer
from t5peek.data.relations import PREDICTION_COLUMNS
from t5peek.evaluation.cloze import encode_queries
from t5peek.studies import score_predictions
from t5peek.studies.paraphrase_consistency.metrics import MAIN_METRICS, tabulate_changes
from t5peek.studies.paraphrase_consistency.plots import plot_consistency_curves
from t5peek.studies.paraphrase_consistency.report import build_pruning_report, build_report
from t5peek.tokenization.prompts import TextCodec


def make_predictions(**facts_by_relation):
    """Each fact is a string: its object, followed by its prediction under each pattern."""
    rows = [
        (relation, f"s{fact_index}", fact[0], f"p{pattern_index}", prediction)
        for relation, facts in facts_by_relation.items()
        for fact_index, fact in enumerate(facts)
        for pattern_index, prediction in enumerate(fact[1:])
    ]
    return pd.DataFrame(rows, columns=PREDICTION_COLUMNS)


def compute_agreement(facts):
    pairs = [first == second for fact in facts for first, second in itertools.combinations(fact[1:], 2)]
    return np.mean(pairs) if pairs else np.nan


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.text("abc", min_size=5, max_size=5), min_size=1, max_size=8))
def test_metrics_follow_their_definitions(facts):
    expected = {
        "accuracy": np.mean([fact[0] == fact[1] for fact in facts]),
        "consistency": compute_agreement(facts),
        "consistent_accuracy": np.mean([len(set(fact)) == 1 for fact in facts]),
        "known_consistency": compute_agreement([fact for fact in facts if fact[0] in fact[1:]]),
        "unknown_consistency": compute_agreement([fact for fact in facts if fact[0] not in fact[1:]]),
        "baseline_accuracy": max(np.mean([fact[0] == name for fact in facts]) for name in "abc"),
    }
    actual = score_predictions(make_predictions(r=facts)).table.iloc[0]
    assert (actual[list(expected)] / 100).to_dict() == pytest.approx(expected, nan_ok=True)


def test_means_exclude_many_to_many_and_single_pattern_relations():
    predictions = make_predictions(a=["xxX"] * 9, b=["xxy", "xyy"], P47=["xyz"], single=["xy"])
    means = score_predictions(predictions).means.set_index("metric")
    assert means.loc["accuracy", ["value", "deviation"]].tolist() == pytest.approx([75, np.std([100, 50], ddof=1)])
    assert means.loc["consistency", "value"] == 75
    assert score_predictions(predictions, many_to_many="B").table["in_means"].tolist() == [True, False, True, False]


def test_missing_and_conflicting_predictions_are_rejected():
    with pytest.raises(UserError, match="no prediction for 's1'"):
        score_predictions(make_predictions(r=["xxx", "xx"]))
    with pytest.raises(UserError, match="two predictions for 's0' under 'p1'"):
        score_predictions(pd.concat([make_predictions(r=["xxx"]), make_predictions(r=["xxy"])]))


def test_relation_plot_shows_each_metric_sorted_by_consistency():
    sheet = score_predictions(make_predictions(a=["xxy", "yxx"], b=["xxx"], P47=["xyz"])).plot()
    plotted = {name: [line.get_xdata().tolist() for line in axes.lines] for name, axes in sheet.panels.items()}
    assert plotted == {
        "accuracy": [[100, 50, 0], [100, 50, 100]],
        "consistency": [[100, 50, 0]],
        "consistent_accuracy": [[100, 0, 0], [100, 50, 100]],
    }
    assert [label.get_text() for label in sheet.panels["accuracy"].get_yticklabels()] == [
        "b",
        "a",
        "P47 (not in means)",
    ]


def test_curves_and_finding_show_changes_from_first_round():
    before, after = (score_predictions(make_predictions(r=facts * 20)) for facts in (["xxx", "yyy"], ["xxy", "yyy"]))
    rounds = tabulate_changes({0: before.facts, 2: after.facts}, "round").assign(fraction=[0, 0.5])
    panels = plot_consistency_curves(rounds, rounds["round"], "Round").panels
    assert [line.get_ydata().tolist() for line in panels["means"].lines] == [[100, 100], [100, 50], [100, 50], [50, 75]]
    assert [line.get_xydata()[1].tolist() for line in panels["changes"].lines] == [[2, 0], [2, -50], [2, -50]]
    assert [rounds[f"{metric}_change_high"][0] for metric in MAIN_METRICS] == [0, 0, 0]
    assert build_pruning_report(after, rounds).finding == (
        "Over 40 facts, consistency first clearly falls at 50% masked, "
        "and accuracy does not clearly fall up to 50% masked."
    )


def test_report_draws_no_conclusion_from_few_or_excluded_facts():
    assert build_report(score_predictions(make_predictions(r=["xxx"]))).finding.startswith("Too few facts")
    assert build_report(score_predictions(make_predictions(r=["xx"]))).finding.startswith("No relation counts")


@pytest.mark.slow
def test_prompts_have_the_tokens_of_seqio():
    tokenizer = read_tokenizer(open_checkpoint("google-t5/t5-small").vocabulary_path)
    text = TextCodec(tokenizer, "Q: {question}")
    queries = [("Paris", "[X] is in [Y]."), ("Paris", "[Y]'s [X]"), ("Paris", "Where is [X]?")]
    pieces = tokenizer.list_pieces()
    assert ["".join(f"{pieces[token]}|" for token in ids) for ids in encode_queries(text, queries)] == [
        "▁Paris|▁is|▁in|▁<extra_id_0>|.|</s>|",
        "▁<extra_id_0>|'|s|▁Paris|</s>|",
        "▁Q|:|▁Where|▁is|▁Paris|?|</s>|",
    ]
    words = tokenizer.encode_words(["He", "'s", "in", "Timbuktu", ",", "now", "."])
    assert [*itertools.chain(*words), 1] == text.encode(["He's in Timbuktu, now."])[0]
    words = tokenizer.encode_words(["a", "(", "well", "-", "known", ")"], attached=(2, 3, 4))
    assert [*itertools.chain(*words), 1] == text.encode(["a (well-known)"])[0]
