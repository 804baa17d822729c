"""Tokens, coloured by a value each."""

import dataclasses
import html
from collections.abc import Sequence
from typing import Any

import numpy as np

from t5peek.common.errors import UserError

# Vermilion and blue, which colour-blind readers can tell apart. The signs are those of the reports' heatmaps.
_POSITIVE_COLOR = (213, 94, 0)
_NEGATIVE_COLOR = (0, 114, 178)
_WHITE_TEXT_INTENSITY = 0.75
# Styles are inline, since a notebook shares one page between all outputs. The background suits dark themes too.
_BOX_STYLE = (
    "font:14px/1.3 system-ui,sans-serif;color:#1a1a1a;background:#fff;padding:4px;max-height:40em;overflow:auto"
)
_TOKEN_STYLE = (
    "display:inline-block;margin:1px;padding:2px 5px;border:1px solid #ccc;border-radius:3px;white-space:pre;"
    "text-align:center;unicode-bidi:isolate"
)


def _mix_color(value: float) -> str:
    """Returns the CSS colours of a token whose `value` is from -1 to 1."""
    color = _POSITIVE_COLOR if value >= 0 else _NEGATIVE_COLOR
    channels = ",".join(str(round(255 + abs(value) * (channel - 255))) for channel in color)
    return f"background:rgb({channels});color:{'#fff' if abs(value) > _WHITE_TEXT_INTENSITY else '#1a1a1a'}"


def _render_token(token: str, caption: str, style: str, position: int) -> str:
    # Notebooks typeset text between two dollar signs, unless it is in a `code` element.
    text = f'<code style="all:unset">{html.escape(token)}</code>'
    small = f'<span style="display:block;font-size:10px">{caption}</span>'
    return f'<span style="{_TOKEN_STYLE};{style}" title="position {position}">{text}{small}</span>'


class TokenList(list[str]):
    """A list of token labels, which a notebook shows with their positions."""

    def _repr_html_(self) -> str:
        tokens = [
            _render_token(token, str(position), _mix_color(-0.15 * (position % 2)), position)
            for position, token in enumerate(self)
        ]
        return f'<div style="{_BOX_STYLE}">{"".join(tokens)}</div>'


@dataclasses.dataclass(frozen=True, eq=False)
class TokenView:
    """The result of `show_tokens`.

    Attributes:
        tokens: The text of each token.
        values: `[rows, tokens]`.
        labels: One for each row.
    """

    tokens: Sequence[str]
    values: np.ndarray
    labels: Sequence[str]

    def to_html(self) -> str:
        """Returns an HTML fragment without scripts."""
        limit = float(np.abs(self.values).max(initial=0)) or 1.0
        rows = []
        for label, values in zip(self.labels, self.values.tolist(), strict=True):
            tokens = [
                _render_token(token, f"{value:.3g}", f"min-width:3em;{_mix_color(value / limit)}", position)
                for position, (token, value) in enumerate(zip(self.tokens, values, strict=True))
            ]
            heading = f'<code style="all:unset;flex:0 0 9em;overflow-wrap:anywhere">{html.escape(label)}</code>'
            row = f"{heading if any(self.labels) else ''}<div>{''.join(tokens)}</div>"
            rows.append(f'<div style="display:flex;gap:6px;align-items:center">{row}</div>')
        return f'<div class="t5peek-tokens" style="{_BOX_STYLE}">{"".join(rows)}</div>'

    def _repr_html_(self) -> str:
        return self.to_html()


def show_tokens(tokens: Sequence[str], values: Any, *, labels: Sequence[str] | None = None) -> TokenView:
    """Colours tokens by a value each: red if positive and blue if negative, on one scale for all rows.

    Args:
        tokens: The text of each token, as `model.to_str_tokens` returns it.
        values: `[tokens]`, or `[rows, tokens]` for several rows.
        labels: A heading for each row.

    Returns:
        A view that a notebook displays. Its method `to_html()` returns the HTML.
    """
    if isinstance(tokens, str) or not all(isinstance(token, str) for token in tokens):
        raise UserError(f"tokens must be a list of strings, as model.to_str_tokens returns, not {tokens!r:.60}.")
    rows = np.atleast_2d(np.asarray(values, float))
    if rows.ndim != 2 or rows.shape[1] != len(tokens):
        raise UserError(f"values has shape {np.shape(values)}. Give one value for each of the {len(tokens)} tokens.")
    if not np.isfinite(rows).all():
        raise UserError("values has entries that are not finite. Replace them, for example with numpy.nan_to_num.")
    if labels is not None and len(labels) != len(rows):
        raise UserError(f"There are {len(labels)} labels and {len(rows)} rows of values. Give one label for each row.")
    return TokenView(list(tokens), rows, [""] * len(rows) if labels is None else [str(label) for label in labels])
