"""The figure that every plot function returns: a sheet of named panels."""

import io
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.colorbar import Colorbar
from matplotlib.figure import Figure, SubFigure
from matplotlib.transforms import Bbox

_DPI = 150
_LEGEND_HANDLE_INCHES = 0.6
_LEGEND_CHARACTERS_PER_INCH = 14


def escape_mathtext(text: str) -> str:
    """Returns `text` with its dollar signs escaped, so that matplotlib draws it literally."""
    return text.replace("$", r"\$")


def ignore_missing_glyphs() -> None:
    """Adds a warning filter for characters outside the font. They are drawn as boxes; the tables have the text."""
    warnings.filterwarnings("ignore", r"Glyph \d+ .* missing from|Matplotlib currently does not support")


class Sheet(Figure):
    """A matplotlib figure whose panels a report also saves as separate files.

    Give every panel its title, axis labels and tick labels. To omit a repeated one from the sheet, make it invisible:
    the panel's own file shows it again. A sheet is independent of pyplot, and displays itself in a notebook.

    Args:
        width: The width in inches.
        height: The height in inches.
        sample: The sample size for the caption, if it differs from `ReportContent.sample`.

    Attributes:
        panels: The axes by panel name, from which the panel's file name derives.
        colorbars: The colour bar of each panel that has one.
        caption: The caption of the saved files, which the report sets.
    """

    def __init__(self, width: float, height: float, *, sample: str = "") -> None:
        super().__init__(figsize=(width, height), dpi=_DPI, layout="constrained")
        FigureCanvasAgg(self)  # Unlike the default canvas, it reuses its renderer to measure text.
        self.sample = sample
        self.caption = ""
        self.panels: dict[str, Axes] = {}
        self.colorbars: dict[Axes, Colorbar] = {}
        self._content_bbox: Bbox | None = None

    def add_panel(self) -> Axes:
        """Returns the axes of a new panel "main" that fills the sheet."""
        return self.add_panels(["main"])["main"]

    def add_panels(
        self, names: Iterable[str | None], *, columns: int | None = None, group: SubFigure | None = None, **options: Any
    ) -> dict[str, Axes]:
        """Adds a grid of panels.

        Args:
            names: The panels' names in row-major order, unique in the sheet. None leaves a cell empty.
            columns: The column count. By default all panels are in one row.
            group: The result of `add_groups` to fill. By default the grid fills the sheet.
            **options: Arguments of `Figure.subplots`, such as `sharex` or `width_ratios`. The sheet shows the label
                and tick labels of a shared axis only on the outer panels.

        Returns:
            The axes of the new panels, by name.
        """
        cells = list(names)
        columns = columns or len(cells)
        cells += [None] * (-len(cells) % columns)
        grid = (group or self).subplots(len(cells) // columns, columns, squeeze=False, **options)
        panels = {}
        for index, (name, axes) in enumerate(zip(cells, grid.flat, strict=True)):
            if name is None:
                axes.set_visible(False)
                continue
            panels[name] = axes
            if options.get("sharex") in (True, "all", "col"):
                is_bottom = not any(cells[index + columns :: columns])
                axes.xaxis.label.set_visible(is_bottom)
                axes.tick_params(labelbottom=is_bottom)
            if options.get("sharey") in (True, "all", "row"):
                axes.yaxis.label.set_visible(index % columns == 0)
        self.panels |= panels
        return panels

    def add_groups(self, titles: Sequence[str], *, columns: int = 1) -> list[SubFigure]:
        """Divides the sheet into titled groups of panels.

        Args:
            titles: The groups' titles, as plain text. A panel's file has its group's title in the caption.
            columns: The column count, which divides the count of `titles`.

        Returns:
            One subfigure for each title, to pass to `add_panels`.
        """
        groups = list(np.ravel(self.subfigures(len(titles) // columns, columns, squeeze=False)))
        for group, title in zip(groups, titles, strict=True):
            group.suptitle(escape_mathtext(title))
        return groups

    def add_legend(self, columns: int = 4) -> None:
        """Adds a legend above the panels with each distinct label in them, in at most `columns` columns."""
        handles: dict[str, Any] = {}
        for axes in self.panels.values():
            for handle, label in zip(*axes.get_legend_handles_labels(), strict=True):
                handles.setdefault(label, handle)
        column_inches = _LEGEND_HANDLE_INCHES + max(map(len, handles), default=0) / _LEGEND_CHARACTERS_PER_INCH
        columns = max(min(columns, int(self.get_figwidth() / column_inches)), 1)
        self.legend(handles.values(), handles.keys(), loc="outside upper center", ncols=columns, frameon=False)

    def add_colorbar(self, panels: Iterable[Axes], label: str, **options: Any) -> Colorbar:
        """Adds one vertical colour bar for heatmaps that share a colour scale.

        Args:
            panels: The heatmaps' axes, all in one group.
            label: The label of the colour bar, as plain text.
            **options: Arguments of `Figure.colorbar`, such as `format` or `extend`.

        Returns:
            The colour bar.
        """
        panels = list(panels)
        options.setdefault("pad", 0.02)
        colorbar = panels[0].figure.colorbar(panels[0].images[0], ax=panels, label=escape_mathtext(label), **options)
        self.colorbars |= dict.fromkeys(panels, colorbar)
        return colorbar

    def freeze_layout(self) -> Bbox:
        """Runs the layout engine once and removes it, since matplotlib would run it again for each saved file.

        Returns:
            The bounding box of the content in display coordinates. Labels can extend beyond the figure.
        """
        engine = self.get_layout_engine()
        if engine is not None:
            for axes in self.panels.values():
                # With an explicit `y`, matplotlib does not measure all tick labels to position the title.
                axes.set_title(axes.get_title(), y=1, fontsize=axes.title.get_fontsize())
            for axes in self.axes:
                axes.spines[:].set_in_layout(False)  # Measuring a spine recomputes all its ticks.
            engine.execute(self)
            self.set_layout_engine(None)
        if engine is not None or self._content_bbox is None:
            self._content_bbox = self.get_tightbbox().transformed(self.dpi_scale_trans)
        return self._content_bbox

    def to_bytes(self, file_format: str, bbox_inches: Bbox | str = "tight") -> bytes:
        """Returns the region `bbox_inches` of the sheet as a file in `file_format`, such as "png" or "pdf"."""
        buffer = io.BytesIO()
        # Publishers reject the default Type 3 fonts.
        with matplotlib.rc_context({"pdf.fonttype": 42}), warnings.catch_warnings():
            ignore_missing_glyphs()
            self.savefig(buffer, format=file_format, dpi=_DPI, bbox_inches=bbox_inches)
        return buffer.getvalue()

    def _repr_png_(self) -> bytes:
        return self.to_bytes("png")
