"""`studies.trace`, its plots and its command, on a tiny model."""

import re

import numpy as np
import pandas as pd
import pytest

from t5peek import UserError, studies, trace
from t5peek.studies.causal_tracing.plots import plot_lenses
from t5peek.studies.causal_tracing.report import build_report
from t5peek.studies.causal_tracing.subjects import find_subject_tokens
from tests.commands import run_command

QUESTION = "Who is it?"
SETTINGS = {"subject": "Who is it", "max_answer_tokens": 3}


@pytest.fixture(scope="module")
def exact_result(tiny_model):
    return studies.trace(tiny_model, QUESTION, **SETTINGS)


@pytest.mark.parametrize(
    ("subject", "expected"), [("las vegas", "Las Vegas"), ("state", "state"), ("Vega", ""), ("Reno", ""), (" ", "")]
)
def test_subject_matches_complete_words_after_the_prompt(tiny_model, subject, expected):
    tokenizer = tiny_model.text.tokenizer
    question = "What state is Las Vegas in?"
    prompt_ids, token_ids = tokenizer.encode(["state this", f"state this {question}"])
    span = find_subject_tokens(token_ids, subject, question, tokenizer)
    assert tokenizer.decode([token_ids[index] for index in span]).strip() == expected
    assert not span or span.start >= len(prompt_ids) - 1


def test_each_question_is_traced_or_has_a_skip_reason(tiny_model):
    [prediction] = tiny_model.answer([QUESTION], max_answer_tokens=3)
    cases = [(prediction, "Who is it"), ("Rome", "Who"), (prediction, "Oslo")]
    questions = [{"question": QUESTION, "answer": answer, "subject": subject} for answer, subject in cases]
    result = studies.trace(tiny_model, questions, methods=["first_order"], max_answer_tokens=3)
    assert result.questions["status"].tolist() == ["traced", "wrong_answer", "subject_not_in_question"]
    findings = result.questions["finding"]
    best = result.peaks.query("state == 'feed_forward' and is_tied").sort_values("recovered").iloc[-1]
    assert re.search(f"{best['stack']} layer.* at .*{re.escape(repr(best['token']))}", findings[0])
    assert f"{best['recovered']:.0%} ({100 * best['recovered_low']:.0f} to" in findings[0]
    assert f"It says {prediction!r}, not 'Rome'" in findings[1]
    with pytest.raises(UserError, match="gets it wrong"):
        result.plot(1)


def test_negligible_noise_gives_no_trace(tiny_model):
    result = studies.trace(tiny_model, QUESTION, subject="it", noise_scale=0.01, max_answer_tokens=3)
    assert result.questions["status"].tolist() == ["unaffected"]
    assert result.table.empty
    assert list(build_report(result).figures) == ["lenses"]


def test_methods_give_the_same_finding(tiny_model, exact_result):
    estimated_result = studies.trace(tiny_model, QUESTION, methods="first_order", **SETTINGS)
    assert exact_result.questions["finding"][0] == estimated_result.questions["finding"][0]
    peaks = exact_result.peaks.merge(exact_result.table, on=["stack", "state", "layer", "place"])
    assert len(peaks) == len(exact_result.peaks)
    assert peaks["recovered_x"].equals(peaks["recovered_y"])


@pytest.mark.parametrize(
    ("question", "subject", "message"),
    [
        ("What is the capital of Germany?", "Germny", "'Germny' is not in"),
        pytest.param("Why " * 100 + "?", "Why", "set methods to first_order", id="too long"),
    ],
)
def test_untraceable_question_is_rejected(tiny_model, question, subject, message):
    with pytest.raises(UserError, match=message):
        studies.trace(tiny_model, question, subject=subject)


def test_heatmaps_show_the_table_on_one_scale_for_streams_and_one_for_outputs(exact_result):
    sheet = exact_result.plot()
    table = exact_result.table
    assert len(sheet.panels) == 8
    assert len(set(sheet.colorbars.values())) == 2
    for (stack, state), rows in table.groupby(["stack", "state"]):
        axes = sheet.panels[f"{stack}_{state}"]
        image = axes.images[0]
        np.testing.assert_allclose(image.get_array()[rows["place"], rows["layer"]], rows["recovered"])
        limit = table.loc[(table["state"] == "residual") == (state == "residual"), "recovered"].abs().max()
        assert (image.norm.vmin, image.norm.vmax) == (-limit, limit)
        assert sheet.colorbars[axes].norm is image.norm
    labels = [label.get_text() for label in sheet.panels["encoder_residual"].get_yticklabels()]
    tokens = table.query("stack == 'encoder' and state == 'residual' and layer == 0")
    assert [label.removesuffix("*") for label in labels] == tokens["token"].tolist()
    assert [label.endswith("*") for label in labels] == tokens["role"].str.startswith("subject").tolist()


def test_several_facts_are_plotted_as_their_average_by_role(tiny_model):
    questions = [{"question": QUESTION, "subject": subject} for subject in ("Who is it", "Who is")]
    result = studies.trace(tiny_model, questions, methods="first_order", max_answer_tokens=3)
    rows = result.table.query("stack == 'encoder' and state == 'attention' and role == 'subject, last token'")
    assert rows["example"].nunique() == 2
    axes = result.plot().panels["encoder_attention"]
    row_index = list(axes.yaxis.get_major_formatter().format_ticks(axes.get_yticks())).index("subject, last token")
    np.testing.assert_allclose(axes.images[0].get_array()[row_index], rows.groupby("layer")["recovered"].mean())


def test_lens_curves_show_each_stacks_probabilities():
    means = pd.DataFrame(
        {"stack": ["encoder", "encoder", "decoder"], "layer": [0, 1, 0], "probability": [0.1, 0.4, 0.2]}
    )
    lines = plot_lenses(means.assign(probability_low=np.nan, probability_high=np.nan)).panels["main"].lines
    actual = {line.get_label(): line.get_xydata().tolist() for line in lines}
    assert actual == {"encoder lens": [[0, 0.1], [1, 0.4]], "decoder lens": [[0, 0.2]]}


@pytest.mark.usefixtures("skip_figure_rendering")
def test_command_traces_one_question(tiny_directory, tmp_path, capsys):
    macros = {"MODEL": tiny_directory, "QUESTION": "Who is $it$?", "MAX_ANSWER_TOKENS": 3, "OUTPUT_DIR": tmp_path}
    assert run_command(trace, **macros, SUBJECT="Oslo") == 2
    assert "The subject 'Oslo' is not in" in capsys.readouterr().err
    assert run_command(trace, **macros, SUBJECT="Who is $it$", METHODS="exact,first_order") == 0
    assert "matters most" in capsys.readouterr().out
    assert (tmp_path / "figures/trace_0_exact.png").exists()


@pytest.mark.parametrize(
    ("macros", "message"),
    [({"QUESTION": QUESTION, "TASK": "t5peek_demo"}, "are both set"), ({"SUBJECT": "it"}, "go with a QUESTION")],
)
def test_command_rejects_conflicting_question_macros(macros, message, capsys):
    assert run_command(trace, **macros) == 2
    assert message in capsys.readouterr().err
