"""Every study that grades answers follows the task's metric."""

import importlib
import json

import numpy as np
import pandas as pd
import pytest
import sacrebleu

import t5peek
import t5peek.export
import t5peek.prune
from t5peek import UserError, studies
from tests import tiny
from tests.commands import assert_resumes, read_summary, run_command

OPTIONS = {"max_answer_tokens": 4}


@pytest.fixture(scope="module")
def pairs(tiny_model):
    """Sentences as answers, which contain the model's output and never equal it."""
    texts = [example.question for example in tiny.make_half_correct_questions(tiny_model)]
    outputs = tiny_model.answer(texts, **OPTIONS)
    return [
        (text, f"{output} is in a b c {index}") for index, (text, output) in enumerate(zip(texts, outputs, strict=True))
    ]


def compute_chrf(predictions, pairs):
    return sacrebleu.corpus_chrf(list(predictions), [[answer for _, answer in pairs]]).score


def test_answer_reports_chrf_for_sentences(tiny_model, pairs):
    result = studies.answer(tiny_model, pairs, **OPTIONS)
    assert result.metrics["metric"].tolist()[:2] == ["chrf", "bleu"]
    assert result.metrics["value"][0] == pytest.approx(compute_chrf(result.table["prediction"], pairs))
    assert 100 * result.table["chrf"][0] == pytest.approx(compute_chrf(result.table["prediction"][:1], pairs[:1]))


def test_answer_measures_agreement_only_under_a_mask(tiny_model, pairs):
    texts, mask = [text for text, _ in pairs], tiny.make_head_mask()
    with pytest.raises(UserError, match="with itself"):
        studies.answer(tiny_model, texts, metrics="agreement")
    result = studies.answer(tiny_model, texts, mask=mask, metrics="agreement", **OPTIONS)
    expected = np.equal(tiny_model.answer(texts, **OPTIONS), tiny_model.answer(texts, mask=mask, **OPTIONS))
    assert result.metrics["value"][0] == pytest.approx(100 * expected.mean())
    assert expected.mean() < 1


def test_fisher_scores_every_sentence(tiny_model, pairs):
    assert studies.importance(tiny_model, pairs, methods="fisher", **OPTIONS).scored_counts == {"fisher": len(pairs)}
    with pytest.raises(UserError, match="none of the"):
        studies.importance(tiny_model, pairs, methods="fisher", metrics="exact_match", **OPTIONS)


def test_agreement_needs_no_answers(tiny_model, pairs):
    texts = [text for text, _ in pairs]
    with pytest.raises(UserError, match=r"no answer.*metrics set to agreement"):
        studies.prune(tiny_model, texts)
    options = {"methods": "attn", "max_pruned": 0.1, "metrics": "agreement", **OPTIONS}
    result = studies.prune(tiny_model, texts, **options)
    before, after = (rows["prediction"].to_numpy() for _, rows in result.predictions.groupby("round"))
    assert result.table["retained"].tolist() == pytest.approx([1, (before == after).mean()])
    pd.testing.assert_frame_equal(studies.prune(tiny_model, pairs, **options).heads, result.heads)


def test_noise_and_roles_follow_the_metric(tiny_model, pairs):
    expected = compute_chrf(tiny_model.answer([text for text, _ in pairs], **OPTIONS), pairs)
    options = {"sites": "v", "absolute_sigmas": 3.0, "relative_sigmas": (), "noise_seeds": 1, "only_known": True}
    table = studies.noise(tiny_model, pairs, **options, **OPTIONS).table
    assert table["chrf"][0] == pytest.approx(expected)
    assert table["retained"][1] == pytest.approx(table["chrf"][1] / expected)
    assert table["retained"][1] < 0.9
    row = studies.roles(tiny_model, pairs, roles="cross", step=0.5, **OPTIONS).table.iloc[0]
    assert row["whole_chrf"] == pytest.approx(expected)
    assert row["reached"]
    assert row["chrf"] < expected


@pytest.mark.usefixtures("skip_figure_rendering")
def test_prune_and_export_follow_the_metric(tiny_directory, pairs, tmp_path):
    task, run = tmp_path / "sentences.jsonl", tmp_path / "run"
    task.write_text("\n".join(json.dumps({"question": text, "answer": answer}) for text, answer in pairs))
    macros = {"METHODS": "attn", "ORDER": "least", "STEP": 0.05, "STOP_BELOW": 0.6, "MAX_ANSWER_TOKENS": 4}
    assert run_command(t5peek.prune, MODEL=tiny_directory, TASK=task, OUTPUT_DIR=run, **macros) == 0
    summary = read_summary(run)
    assert "of its chrF (95% interval" in summary["finding"]
    assert summary["settings"]["METRICS"] == ["chrf", "bleu"]
    curve = pd.read_csv(run / "curve.csv")
    predictions = pd.read_json(run / "predictions.jsonl", lines=True, dtype={"prediction": str})
    expected = np.array([compute_chrf(rows["prediction"], pairs) for _, rows in predictions.groupby("round")])
    np.testing.assert_allclose(curve["retained"], expected / expected[0], rtol=1e-4)
    assert (curve["retained"] < 0.6).tolist() == [False] * (len(curve) - 1) + [True]
    assert_resumes(t5peek.prune, run, tmp_path / "resumed")

    assert run_command(t5peek.export, RUN=run, OUTPUT_DIR=tmp_path / "model") == 0
    assert read_summary(tmp_path / "model")["settings"]["ROUND"] == len(curve) - 2
    comparison = pd.read_csv(tmp_path / "model" / "comparison.csv")
    assert comparison["chrf"][0] == pytest.approx(expected[-2], rel=1e-4)


def test_max_input_tokens_sets_the_limit(tiny_directory):
    model = t5peek.load(tiny_directory, max_input_tokens=8)
    with pytest.raises(UserError, match=r"item 2 of the list: .* limit is 8\. Raise max_input_tokens"):
        studies.answer(model, ["Why?", "why " * 8])


@pytest.mark.slow
@pytest.mark.usefixtures("skip_figure_rendering")
@pytest.mark.parametrize(
    ("command", "macros", "phrase"),
    [
        ("answer", {}, "the model scores chrF"),
        ("noise", {"SITES": "v", "NOISE_SEEDS": 1, "METRICS": "rouge"}, "scores ROUGE-L"),
        ("prune", {"ROLES": "cross", "STEP": 0.5, "METRICS": "agreement_chrf"}, "predictions that pruning changed"),
        ("prune", {"METHODS": "fisher,random", "MAX_PRUNED": 0.1, "METRICS": "agreement,bleu"}, "agreement goes from"),
        ("finetune", {"TRAIN_STEPS": 1, "METRICS": "chrf,agreement"}, "and chrF on"),
    ],
)
def test_reports_name_the_metric(tiny_directory, pairs, tmp_path, command, macros, phrase):
    task, run = tmp_path / "sentences.jsonl", tmp_path / "run"
    task.write_text("\n".join(json.dumps({"question": text, "answer": answer}) for text, answer in pairs))
    module = importlib.import_module(f"t5peek.{command}")
    assert run_command(module, MODEL=tiny_directory, TASK=task, OUTPUT_DIR=run, MAX_ANSWER_TOKENS=4, **macros) == 0
    assert phrase in read_summary(run)["finding"]
