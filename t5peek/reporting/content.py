"""The content of a report, as a study describes it. This module does not import matplotlib."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from t5peek.common.views.attention import AttentionView
from t5peek.common.views.tokens import TokenView

if TYPE_CHECKING:
    from t5peek.reporting.sheet import Sheet


@dataclasses.dataclass(frozen=True)
class Section:
    """One section of the HTML report. Empty fields are omitted.

    Attributes:
        title: The heading.
        text: A paragraph of plain text.
        figure: A key of `ReportContent.figures`.
        table: A table whose cells are shown without further formatting.
        explorer: The data of the interactive head maps, from `explorer.py`. A report has at most one.
        views: Coloured tokens and attention views, from `common/views/`.
    """

    title: str
    text: str = ""
    figure: str | None = None
    table: pd.DataFrame | None = None
    explorer: dict[str, Any] | None = None
    views: Sequence[TokenView | AttentionView] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class ReportContent:
    """Everything that a command writes or prints about its result.

    Attributes:
        finding: The conclusion, in one or two sentences.
        headline: The main numbers, for summary.json.
        overview: A short table for the terminal.
        tables: The result tables by file name, which ends in .csv or .jsonl.
        figures: The figures by file name, without an extension.
        sections: The sections of the HTML report, in order.
        sample: The sample size for captions, such as "121 known answers of 410 questions".
    """

    finding: str
    headline: pd.DataFrame
    overview: pd.DataFrame
    tables: dict[str, pd.DataFrame]
    figures: dict[str, "Sheet"]
    sections: list[Section]
    sample: str = ""
