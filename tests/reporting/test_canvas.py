import io

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.backends.backend_pdf import RendererPdf
from PIL import Image

from t5peek.methods.importance.method_spec import format_method_label
from t5peek.reporting.canvas import render_figure, render_figure_files
from t5peek.reporting.heatmaps import build_linear_scale, draw_heatmap
from t5peek.reporting.sheet import Sheet
from t5peek.reporting.style import GRAY, plot_line, plot_method_line, plot_points, set_row_labels

ROWS = pd.DataFrame({"f1": [0.2, 0.4], "f1_low": [0.1, None], "f1_high": [0.3, None]})


@pytest.fixture
def pdf_texts(monkeypatch):
    """The strings that are drawn into PDF files. Mathtext is recorded as None."""
    texts = []
    draw_text = RendererPdf.draw_text

    def record_text(renderer, context, x, y, text, font, angle, ismath=False, mtext=None):
        texts.append(None if ismath else text)
        draw_text(renderer, context, x, y, text, font, angle, ismath, mtext)

    monkeypatch.setattr(RendererPdf, "draw_text", record_text)
    return texts


def make_curve_sheet():
    sheet = Sheet(4, 3)
    for name, axes in sheet.add_panels("abc", columns=2, sharex=True, sharey=True).items():
        plot_line(axes, [0, 1], ROWS, "f1", f"${name}$")
        axes.set(xlabel="Step", ylabel="F1", title=f"Panel {name}")
        axes.set_xticks([0], ["start"])
        axes.set_yticks([0.2], ["low"])
    sheet.add_legend()
    return sheet


def test_sheet_omits_inner_labels_and_has_caption(pdf_texts):
    sheet = make_curve_sheet()
    sheet.caption = r"$\oops$ on trivia"
    assert b"/Type3" not in render_figure(sheet, "pdf")
    assert [pdf_texts.count(text) for text in ("Step", "start", "F1", "low")] == [2, 2, 2, 2]
    assert {sheet.caption, "$a$", "$b$", "$c$"} <= set(pdf_texts)


@pytest.mark.parametrize("name", "ab")
def test_panel_has_own_labels_legend_and_caption(pdf_texts, name):
    sheet = make_curve_sheet()
    sheet.caption = r"$\oops$ on trivia"
    assert b"/Type3" not in render_figure(sheet.panels[name], "pdf")
    assert sorted(pdf_texts) == sorted([f"Panel {name}", "Step", "start", "F1", "low", f"${name}$", sheet.caption])


def test_heatmap_panel_has_colorbar_and_group_title_and_restores_sheet(pdf_texts):
    sheet = Sheet(5, 3)
    scale = build_linear_scale(1)
    for group, names in zip(sheet.add_groups(["First", "$2$nd"]), ["ab", "cd"], strict=True):
        panels = sheet.add_panels(names, group=group, sharey=True).values()
        for axes in panels:
            draw_heatmap(axes, [[0, 1]], scale)
        sheet.add_colorbar(panels, f"Score {names}")
    expected = render_figure(sheet, "png")
    render_figure(sheet.panels["d"], "pdf")
    assert {"$2$nd", "Score cd"} <= set(pdf_texts)
    assert not {"First", "Score ab"} & set(pdf_texts)
    assert render_figure(sheet, "png") == expected


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("caption", "glyph_code"), [("T5", b"<0054>"), ("Жук 漢", b"<0416>")])
def test_pdf_embeds_font_for_caption(monkeypatch, caplog, caption, glyph_code):
    monkeypatch.setitem(matplotlib.rcParams, "pdf.compression", 0)
    sheet = Sheet(2, 1)
    sheet.add_panel().set_axis_off()
    sheet.caption = caption
    content = render_figure(sheet, "pdf")
    assert glyph_code in content
    assert b"DejaVuSans" in content
    assert b"/FontFile2" in content
    assert "findfont" not in caplog.text


def test_panel_file_names_are_safe_and_distinct(skip_figure_rendering):
    sheet = Sheet(4, 1)
    sheet.add_panels(["../A b", "a/b", "漢", "x" * 300])
    panel_files = [f"figures/maps/{stem}.pdf" for stem in ("a_b", "a_b_2", "panel", "x" * 80)]
    assert list(render_figure_files("figures/maps", sheet, "")) == [
        "figures/maps.png",
        "figures/maps.pdf",
        *panel_files,
    ]


def test_single_panel_has_no_separate_file(skip_figure_rendering):
    sheet = Sheet(2, 1)
    sheet.add_panel()
    assert list(render_figure_files("metrics", sheet, "")) == ["metrics.png", "metrics.pdf"]


def test_sheet_displays_itself_in_notebook():
    sheet = Sheet(2, 1)
    sheet.add_panel()
    assert Image.open(io.BytesIO(sheet._repr_png_())).format == "PNG"


def test_method_lines_have_scaled_values_and_readable_labels():
    axes = Sheet(2, 1).add_panel()
    plot_method_line(axes, [0, 10], ROWS, "f1", "grad_avg_global_ln", 0, scale=100)
    plot_method_line(axes, [0, 10], ROWS, "f1", "random", 1, has_band=False)
    method_line, random_line = axes.lines
    [band] = axes.collections
    np.testing.assert_allclose(method_line.get_xydata(), [[0, 20], [10, 40]])
    np.testing.assert_allclose(np.unique(band.get_paths()[0].vertices, axis=0), [[0, 10], [0, 30], [10, 40]])
    assert method_line.get_label() == format_method_label("grad_avg_global_ln")
    assert method_line.get_label() != "grad_avg_global_ln"
    assert (random_line.get_color(), random_line.get_linestyle()) == (GRAY, "--")


def test_legend_with_long_labels_fits_sheet_width():
    sheet = Sheet(10, 3)
    axes = sheet.add_panel()
    for index, method in enumerate(["grad_avg_global_ln", "fisher_neurons", "unique_refit", "map_nq", "random"]):
        plot_method_line(axes, [0, 1], ROWS, "f1", method, index)
    sheet.add_legend()
    assert sheet.legends[0].get_window_extent().width <= sheet.bbox.width


def test_points_have_intervals_and_first_row_on_top():
    axes = Sheet(2, 1).add_panel()
    plot_points(axes, [0, 1], ROWS, "f1")
    set_row_labels(axes, ["first", "second"])
    np.testing.assert_allclose(axes.lines[0].get_xydata(), [[0.2, 0], [0.4, 1]])
    np.testing.assert_allclose(axes.collections[0].get_segments(), [[[0.1, 0], [0.3, 0]], [[0.4, 1], [0.4, 1]]])
    assert axes.yaxis_inverted()
