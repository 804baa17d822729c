import base64
import csv
import hashlib
import io
import json
import re
import subprocess
import sys

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from t5peek.reporting.content import ReportContent, Section
from t5peek.reporting.formatting import describe_small_sample, format_answers, format_interval_column
from t5peek.reporting.page import REPORT_FILE, render_report
from t5peek.reporting.sheet import Sheet
from t5peek.reporting.tables import read_table, serialize_table


def render(warnings={}, **fields):  # noqa: B006
    table = pd.DataFrame()
    defaults = {"finding": "", "headline": table, "overview": table, "tables": {}, "figures": {}, "sections": []}
    content = ReportContent(**defaults | fields)
    text = content.finding
    return render_report(
        content, title=text, subject="t5 on trivia", metadata={text: text}, config_text=text, warnings=warnings
    )


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text(st.sampled_from("=+-@\t\r\n\"', <b>&é1"), min_size=1, max_size=8))
def test_text_is_escaped_in_every_file(text):
    table = pd.DataFrame({"text": [text], "number": [-0.1], "missing": pd.array([None], dtype="Int64")})
    files = render(
        finding=f"<i>{text}", tables={"a.csv": table, "a.jsonl": table}, sections=[Section(text, text, table=table)]
    )
    assert json.loads(files["a.jsonl"]) == {"text": text, "number": -0.1, "missing": None}
    _, row = csv.reader(io.StringIO(files["a.csv"].decode(), newline=""))
    assert row == [f"'{text}" if text[0] in "=+-@\t\r" else text, "-0.1", ""]
    assert b"<i>" not in files[REPORT_FILE]
    assert b"<b>" not in files[REPORT_FILE]


def test_formula_in_column_name_is_escaped():
    assert serialize_table("a.csv", pd.DataFrame({"=1+1": [1]})) == b"'=1+1\r\n1\r\n"


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_table_round_trip_keeps_text_that_resembles_missing_value(name):
    table = pd.DataFrame({"answer": ["NA", "null"], "score": [0.5, None]})
    pd.testing.assert_frame_equal(read_table(name, serialize_table(name, table)), table)


def test_content_security_policy_allows_only_explorer_script():
    page = render(sections=[Section("Maps", explorer={"label": "</script><b>"})])[REPORT_FILE].decode()
    [script] = re.findall(r"<script>(.*?)</script>", page, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    assert f"default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'sha256-{digest}'\"" in page
    assert "<b>" not in page


def test_warnings_are_shown_once_and_listed_by_origin():
    files = render(warnings={"Unknown characters.": ["line 1", "line 7"]})
    assert files[REPORT_FILE].count(b"Unknown characters.") == 1
    assert read_table("warnings.csv", files["warnings.csv"])["origin"].tolist() == ["line 1", "line 7"]


def test_caption_has_subject_and_sample_size(skip_figure_rendering):
    figures = {"curves": Sheet(3, 2), "scores": Sheet(3, 2, sample="9 scoring questions")}
    files = render(figures=figures, sample="40 questions")
    assert figures["curves"].caption == "t5 on trivia; 40 questions"
    assert figures["scores"].caption == "t5 on trivia; 9 scoring questions"
    assert {"figures/curves.png", "figures/curves.pdf"} <= files.keys()


def test_interval_column_omits_missing_values():
    table = pd.DataFrame({"f1": [0.25, 0.5, None], "f1_low": [0.2, None, None], "f1_high": [0.3, None, None]})
    assert format_interval_column(table, "f1", scale=100) == ["25.0 (20.0 to 30.0)", "50.0", "n/a"]


def test_only_small_sample_is_described():
    assert describe_small_sample(2, "facts").startswith("Too few facts for a conclusion: 2,")
    assert describe_small_sample(1000, "facts") == ""


def test_long_answer_list_is_shortened():
    assert format_answers(("a", "b", "c")) == "a; b; c"
    assert format_answers(list("abcde")) == "a; b; c (and 2 more)"


@pytest.mark.slow
def test_report_modules_do_not_import_matplotlib():
    modules = ", ".join(f"t5peek.reporting.{name}" for name in ("content", "explorer", "formatting", "page"))
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'matplotlib' not in sys.modules"], check=True)
