import html
import re
import shutil

import numpy as np
import pytest

from t5peek import UserError, show_tokens
from t5peek.common.views import attention
from t5peek.common.views.attention import AttentionMap, AttentionView
from t5peek.common.views.tokens import TokenList
from t5peek.reporting.content import Section
from t5peek.reporting.page import REPORT_FILE
from tests.reporting.test_page import render

TOKENS = ['"><img src=x onerror=alert(1)>', "</script>", "&amp;"]
PATTERNS = np.random.default_rng(0).dirichlet(np.ones(3), size=(2, 4, 2))  # [layers, heads, queries, keys]


def test_tokens_are_escaped_and_coloured_by_value():
    page = show_tokens(TOKENS, [[2, 0, -2], [1, 1, 1]], labels=["<b>", "second"]).to_html()
    assert [html.unescape(text) for text in re.findall(r"<code[^>]*>([^<]*)</code>", page)][:4] == ["<b>", *TOKENS]
    colors = re.findall(r"background:rgb\((.*?)\)", page)
    assert colors[:4] == ["213,94,0", "255,255,255", "0,114,178", "234,174,128"]
    assert "<img" not in page + TokenList(TOKENS)._repr_html_()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("abc", [1, 2, 3]), "list of strings"),
        ((TOKENS, [1, 2]), "each of the 3"),
        ((TOKENS, [1, np.nan, 0]), "finite"),
    ],
)
def test_invalid_token_values_are_refused(arguments, message):
    with pytest.raises(UserError, match=message):
        show_tokens(*arguments)


def test_oversized_attention_view_is_refused(monkeypatch):
    monkeypatch.setattr(attention, "MAX_WEIGHTS", 23)
    with pytest.raises(UserError, match="24 weights"):
        AttentionView([AttentionMap("Cross", 0, ["a", "b"], TOKENS, PATTERNS[0])])


@pytest.mark.slow
def test_attention_views_work_in_a_report(tmp_path):
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("needs chromium")
    from playwright.sync_api import sync_playwright

    maps = [AttentionMap("Cross", 3 + layer, ["a", "b"], TOKENS, pattern) for layer, pattern in enumerate(PATTERNS)]
    views = [AttentionView(maps[:1]), show_tokens(TOKENS, [1, 2, 3]), AttentionView(maps)]
    (tmp_path / REPORT_FILE).write_bytes(render(sections=[Section("Attention", views=views)])[REPORT_FILE])
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic", "--disable-gpu"])
        page = browser.new_page()
        browser_errors = []
        for event in ("dialog", "pageerror", "console"):
            page.on(event, lambda error: browser_errors.append(error))
        page.goto((tmp_path / REPORT_FILE).as_uri())
        first, second = page.locator(".t5peek-attention").all()
        second.locator("select.layer").select_option("4")
        second.get_by_role("button", name="Head 2").click()
        second.locator(".matrix canvas").hover(position={"x": 55, "y": 33})
        assert second.locator(".readout").inner_text() == f'Query 1 "b", key 2 "&amp;": {PATTERNS[1, 2, 1, 2]:.3f}'
        assert first.locator(".readout").inner_text().endswith(f"{PATTERNS[0, :, 0].mean(axis=0).max():.3f}")
        assert first.locator(".tokens span").all_inner_texts() == TOKENS
        assert page.locator("img").count() == 0
        assert not browser_errors
