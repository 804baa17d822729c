import shutil

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from t5peek import UserError, explain, studies
from t5peek.common.input_warnings import InputWarning
from t5peek.methods.contrast_pairs import ContrastPair
from t5peek.reporting.page import render_report
from t5peek.studies.explanation.pairs import _choose_key_tokens
from t5peek.studies.explanation.report import build_report
from t5peek.studies.explanation.tables import average_rows
from tests import tiny
from tests.commands import assert_resumes, run_command

# These have the lengths of tests/methods/attribution, whose programs they share.
ROWS = [
    {"question": "What is the city?", "answer": "a", "corrupted_question": "What is of?", "contrast": "of the"},
    {"question": "What is it?", "answer": "it", "corrupted_question": "Who is it?", "contrast": "of the"},
]
OPTIONS = {"target": "first", "max_answer_tokens": 4, "integration_tolerance": 0.1}
MARKUP = "<img src=x onerror=alert(1)></script>$x^$"

pytestmark = pytest.mark.filterwarnings("ignore::t5peek.common.input_warnings.InputWarning")


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny.with_device_profile(tiny_model, batch_tokens=320)


@pytest.fixture(scope="module")
def result(model):
    fields = dict(ROWS[0])
    return studies.explain_answer(model, fields.pop("question"), **fields, **OPTIONS)


def test_tables_of_one_question_add_up(model, result):
    question = result.questions.iloc[0]
    answer_ids, contrast_ids = model.text.encode([ROWS[0]["answer"], ROWS[0]["contrast"]])
    logits = model.run_with_cache(ROWS[0]["question"], [answer_ids], names_filter=[])[0][0]
    expected = logits[range(len(answer_ids)), answer_ids]
    expected[1] -= logits[1, contrast_ids[0]]  # the answer starts with a bare space
    np.testing.assert_allclose(result.logit_attribution.groupby("position")["attribution"].sum(), expected, atol=1e-4)
    assert result.predictions.query("rank == 1")["token_id"].tolist() == logits.argmax(axis=-1).tolist()

    tokens = result.token_attribution
    cross_share = result.key_attribution.query("sublayer == 'cross'")["attribution"].sum()
    assert tokens["cross_attention"].sum() == pytest.approx(cross_share, abs=1e-4)
    change = question["metric"] - question["baseline_metric"]
    assert tokens["integrated_gradients"].sum() == pytest.approx(change, rel=0.1)
    assert result.neurons["attribution"].is_monotonic_decreasing

    shared = result.patching.query("sublayer == 'encoder_residual' and layer == 0 and role == 'before subject'")
    assert len(shared) > 1
    assert not shared["recovered"].any()
    # Nothing follows the last feed-forward sublayer, so its only path is the one to the logits.
    last = result.patching.query("sublayer == 'decoder_ff' and layer == 2").set_index("method")["recovered"]
    assert last["path"] == pytest.approx(last["activation"], abs=1e-4)


def test_file_gives_mean_of_its_questions_and_resumes(result, tiny_directory, tmp_path, skip_figure_rendering, capsys):
    task = tmp_path / "pairs.csv"
    pd.DataFrame(ROWS).rename(columns={"contrast": "corrupted_answer"}).to_csv(task, index=False)
    macros = {name.upper(): value for name, value in OPTIONS.items()}
    macros |= {"MODEL": tiny_directory, "TASK": task, "METHODS": "attribution", "OUTPUT_DIR": tmp_path / "run"}
    assert run_command(explain, **macros) == 0
    questions = pd.read_csv(tmp_path / "run/questions.csv")
    assert questions["metric"][0] == pytest.approx(result.questions["metric"][0], abs=1e-4)
    key_attribution = pd.read_csv(tmp_path / "run/key_attribution.csv")
    assert key_attribution["attribution"].sum() == pytest.approx(questions["key_logit"].mean(), abs=1e-4)
    assert key_attribution["attribution_low"].notna().all()
    assert set(pd.read_csv(tmp_path / "run/patching.csv").query("sublayer == 'cross'")["count"]) == {2}
    assert "Too few questions" in capsys.readouterr().out
    assert_resumes(explain, tmp_path / "run", tmp_path / "copy")

    pd.DataFrame(ROWS).assign(contrast="is").to_csv(task, index=False)
    assert run_command(explain, **macros) == 2


def test_pair_without_metric_gap_is_not_patched(model):
    masked = model.replace_params(
        {name: np.zeros(value.shape) for name, value in model.weights.items() if name.endswith("cross_attention/o")}
    )
    with pytest.warns(InputWarning, match="nothing was patched"):
        result = studies.explain_answer(masked, ROWS[:1], **OPTIONS)
    assert result.patching.empty
    assert "patching.csv" not in build_report(result).tables


def test_weighted_mean_is_ratio_of_means():
    rows = pd.DataFrame({"key": [None] * 3 + ["b"], "value": [1.0, 2, 6, 5], "weight": [1.0, 1, 2, 3]})
    assert average_rows(rows, ["key"], ["value"])["value"].tolist() == [3.75, 5]
    unweighted = average_rows(rows.drop(columns="weight"), ["key"], ["value"]).iloc[0]
    expected = stats.ttest_1samp([1, 2, 6], 0).confidence_interval()
    assert (unweighted["value_low"], unweighted["value_high"]) == pytest.approx(expected)


def test_key_token_skips_shared_prefix_and_bare_space(tiny_model):
    tokenizer = tiny_model.text.tokenizer
    space, the, of = map(tokenizer.list_pieces().index, ["▁", "▁the", "▁of"])
    sentinel = tokenizer.sentinel_ids[0]
    assert _choose_key_tokens(ContrastPair((), (), [sentinel, space, the, 1]), tokenizer) == (2, {})
    assert _choose_key_tokens(ContrastPair((), (), [of, space, the, 1], [of, of, 1]), tokenizer) == (2, {2: of})
    assert _choose_key_tokens(ContrastPair((), (), [the, 1], [the, of, 1]), tokenizer) == (1, {1: of})


@pytest.mark.parametrize(
    ("questions", "options", "message"),
    [
        ("Who?", {"corrupted_question": "Who?"}, "same tokens as the question"),
        ("Who?", {"answer": "a", "contrast": "a"}, "same tokens as the answer"),
        ("Who?", {"corrupted_question": "Who is " * 100}, "set methods to attribution"),
        ("Who?", {"receivers": "decoder.0"}, "Choose a later receiver"),
        (ROWS[:1], {"position": 3, **OPTIONS}, "the answer has 3 tokens"),
        (["Who?"], {"answer": "a"}, "go with one question's text"),
        ([ROWS[0], ROWS[1] | {"contrast": ""}], {}, "item 2 of the list: contrast is empty"),
    ],
)
def test_invalid_input_is_rejected(model, questions, options, message):
    with pytest.raises(UserError, match=message):
        studies.explain_answer(model, questions, **options)


@pytest.mark.slow
def test_report_shows_markup_as_text_in_browser(model, monkeypatch, tmp_path, skip_figure_rendering):
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    monkeypatch.setattr(type(model.text.tokenizer), "get_token_labels", lambda _, ids: [MARKUP] * len(ids))
    content = build_report(studies.explain_answer(model, ROWS[:1], methods="attribution", **OPTIONS))
    content.figures["token_attribution"].freeze_layout()  # raises if a label is parsed as mathematics
    files = render_report(content, title="", subject="", metadata={}, config_text="")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic", "--disable-gpu"]).new_page()
        browser_errors = []
        for event in ("dialog", "pageerror", "console"):
            page.on(event, lambda error: browser_errors.append(error))
        (tmp_path / "report.html").write_bytes(files["report.html"])
        page.goto((tmp_path / "report.html").as_uri())
        for selector in ("h1", ".t5peek-tokens", ".t5peek-attention .keys", "table"):
            assert MARKUP in page.locator(selector).first.text_content(), selector
        assert page.locator("img").count() == len(content.figures)
        assert not browser_errors
