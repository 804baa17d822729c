"""Renders a report's files: tables, figures and one self-contained HTML page."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import jinja2
import pandas as pd

from t5peek.common.views.attention import AttentionView, read_attention_script
from t5peek.reporting.content import ReportContent
from t5peek.reporting.tables import serialize_table

REPORT_FILE = "report.html"


def render_report(
    content: ReportContent,
    *,
    title: str,
    subject: str,
    metadata: Mapping[str, str],
    config_text: str,
    warnings: Mapping[str, Sequence[str]] = {},
) -> dict[str, bytes]:
    """Renders all result files of a run.

    Args:
        content: The study's finding, tables, figures and sections.
        title: The title of the page.
        subject: "MODEL on TASK", for the caption of each figure.
        metadata: Values that are listed under the finding, by label.
        config_text: The gin configuration that repeats the run.
        warnings: For each warning message, the origins of the inputs that caused it.

    Returns:
        The content of each file, by its path relative to the output directory.
    """
    from t5peek.reporting.canvas import render_figure_files  # matplotlib is slow to import

    tables = dict(content.tables)
    warning_rows = [(origin, message) for message, origins in warnings.items() for origin in origins]
    if warning_rows:
        tables["warnings.csv"] = pd.DataFrame(warning_rows, columns=["origin", "warning"])
    files = {name: serialize_table(name, table) for name, table in tables.items()}
    for name, sheet in content.figures.items():
        caption = "; ".join(filter(None, [subject, sheet.sample or content.sample]))
        files |= render_figure_files(f"figures/{name}", sheet, caption)

    script = _read_resource("explorer.js")
    has_attention = any(isinstance(view, AttentionView) for section in content.sections for view in section.views)
    scripts = [script, read_attention_script()] if has_attention else [script]
    template = jinja2.Template(
        _read_resource("report.html.jinja"), autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    page = template.render(
        title=title,
        content=content,
        metadata=metadata,
        config_text=config_text,
        warnings=warnings,
        table_names=list(tables),
        images={name: base64.b64encode(files[f"figures/{name}.png"]).decode() for name in content.figures},
        script=script,
        # The Content-Security-Policy allows only the scripts with these hashes.
        script_sources=" ".join(map(_format_script_source, scripts)),
    )
    return files | {REPORT_FILE: page.encode()}


def _format_script_source(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def _read_resource(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")
