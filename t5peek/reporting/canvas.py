"""Renders a sheet and each of its panels to files, with a caption.

A panel's file is a crop of the sheet with everything else hidden, so it needs no new axes and no layout pass.
"""

import contextlib
import re
import textwrap
import warnings
from collections.abc import Iterator
from typing import Any, cast

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.transforms import Bbox

from t5peek.reporting.fonts import select_font_families
from t5peek.reporting.sheet import Sheet, ignore_missing_glyphs

_MAX_FILE_NAME_LENGTH = 80
_CAPTION_CHARACTERS_PER_INCH = 15
_MARGIN_INCHES = 0.1
_MIN_PANEL_INCHES = (2.6, 1.6)
_COLORBAR_WIDTH_INCHES = 0.12


def render_figure_files(path: str, sheet: Sheet, caption: str) -> dict[str, bytes]:
    """Renders all files of one figure.

    Args:
        path: The figure's path, without an extension.
        sheet: The figure. Its layout is frozen afterwards.
        caption: Plain text to draw at the bottom of each file.

    Returns:
        The content of PATH.png and PATH.pdf, and of PATH/PANEL.pdf for each panel if there are several, by path.
    """
    sheet.caption = caption
    files = {f"{path}.{file_format}": render_figure(sheet, file_format) for file_format in ("png", "pdf")}
    if len(sheet.panels) == 1:
        return files
    for index, (name, axes) in enumerate(sheet.panels.items(), start=1):
        # A name can contain users' text, such as an entity type.
        stem = re.sub(r"[^a-z0-9]+", "_", name.lower())[-_MAX_FILE_NAME_LENGTH:].strip("_") or "panel"
        while f"{path}/{stem}.pdf" in files:
            stem += f"_{index}"
        files[f"{path}/{stem}.pdf"] = render_figure(axes, "pdf")
    return files


def render_figure(figure: Sheet | Axes, file_format: str) -> bytes:
    """Renders a sheet or one of its panels, with the sheet's caption.

    Args:
        figure: A sheet, or a value of `Sheet.panels`.
        file_format: A format of `Figure.savefig`, such as "png" or "pdf".

    Returns:
        The file's content.
    """
    sheet = figure if isinstance(figure, Sheet) else cast(Sheet, figure.figure.figure)
    with contextlib.ExitStack() as stack:
        # With either setting in a matplotlibrc, matplotlib would restore the layout engine.
        stack.enter_context(matplotlib.rc_context({"figure.constrained_layout.use": False, "figure.autolayout": False}))
        stack.enter_context(warnings.catch_warnings())
        ignore_missing_glyphs()
        bbox = sheet.freeze_layout()
        artists: list[Artist] = [sheet]
        caption_lines = [sheet.caption]
        if isinstance(figure, Axes):
            artists = stack.enter_context(_isolate_panel(sheet, figure))
            bbox = Bbox.union([artist.get_tightbbox() or figure.bbox for artist in artists])
            titles = dict.fromkeys([sheet.get_suptitle(), figure.figure.get_suptitle()])
            caption_lines = [title.replace(r"\$", "$") for title in titles] + caption_lines  # Undoes escape_mathtext.
        caption = _add_caption(sheet, caption_lines, bbox)
        stack.callback(caption.remove)
        bbox = Bbox.union([bbox, caption.get_window_extent()]).transformed(sheet.dpi_scale_trans.inverted())
        if file_format == "pdf":
            matplotlib.rcParams["font.sans-serif"] = select_font_families([*artists, caption])
        return sheet.to_bytes(file_format, bbox.padded(_MARGIN_INCHES))


def _add_caption(sheet: Sheet, lines: list[str], content_bbox: Bbox) -> Artist:
    line_length = int(_CAPTION_CHARACTERS_PER_INCH * content_bbox.width / sheet.dpi)
    text = "\n".join(textwrap.fill(line, line_length) for line in lines if line)
    x, y = sheet.transFigure.inverted().transform((content_bbox.x0, content_bbox.y0 - _MARGIN_INCHES * sheet.dpi))
    return sheet.text(x, y, text, fontsize=8, color="0.3", verticalalignment="top", parse_math=False)


@contextlib.contextmanager
def _isolate_panel(sheet: Sheet, axes: Axes) -> Iterator[list[Artist]]:
    """Temporarily shows only `axes`, with all its labels and its legend or colour bar. Yields the visible axes."""
    with contextlib.ExitStack() as stack:
        group_titles = [text for group in sheet.subfigs for text in group.texts]
        for artist in (*sheet.axes, *sheet.texts, *sheet.legends, *group_titles):
            _override(stack, artist, visible=False)
        for artist in (axes, axes.title, axes.xaxis.label, axes.yaxis.label):
            _override(stack, artist, visible=True)
        for axis in (axes.xaxis, axes.yaxis):
            tick = axis.majorTicks[0]
            if not tick.label1.get_visible() and not tick.label2.get_visible():
                axis.set_tick_params(label1On=True)
                stack.callback(axis.set_tick_params, label1On=False)
        if sheet.legends and axes.get_legend_handles_labels()[0]:
            legend = axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
            stack.callback(legend.remove)

        width = max(axes.bbox.width, _MIN_PANEL_INCHES[0] * sheet.dpi)
        height = max(axes.bbox.height, _MIN_PANEL_INCHES[1] * sheet.dpi)
        to_parent = axes.figure.transSubfigure.inverted()
        _override(stack, axes, position=Bbox.from_bounds(0, 0, width, height).transformed(to_parent))
        if axes not in sheet.colorbars:
            yield [axes]
            return
        bar = sheet.colorbars[axes].ax
        bar_width = _COLORBAR_WIDTH_INCHES * sheet.dpi
        position = Bbox.from_bounds(width + bar_width, 0, bar_width, height).transformed(to_parent)
        _override(stack, bar, visible=True, position=position, box_aspect=height / bar_width)
        yield [axes, bar]


def _override(stack: contextlib.ExitStack, artist: Artist, **properties: Any) -> None:
    """Sets `properties` of `artist` until `stack` is closed."""
    for name, value in properties.items():
        setter = getattr(artist, f"set_{name}")
        stack.callback(setter, getattr(artist, f"get_{name}")())
        setter(value)
