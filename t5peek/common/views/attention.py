"""An interactive view of attention patterns. `attention.js` draws it."""

import base64
import dataclasses
import html
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from t5peek.common.errors import UserError

MAX_WEIGHTS = 8_000_000  # about 21 MB of HTML
_LEVELS = 2**16 - 1


class AttentionMap(NamedTuple):
    """The patterns of one attention sublayer on one example.

    Attributes:
        title: The kind of attention, such as "Cross-attention". Maps with the same title have the same tokens.
        layer: Its index.
        queries: A label for each query.
        keys: A label for each key.
        pattern: The weights. They are shown to three decimals, and clipped to the range from 0 to 1.
    """

    title: str
    layer: int
    queries: Sequence[str]
    keys: Sequence[str]
    pattern: Float[np.ndarray, "heads queries keys"]


def read_attention_script() -> str:
    """Returns the script that each view contains, for the hash in a Content-Security-Policy."""
    return Path(__file__).with_name("attention.js").read_text("utf-8")


@dataclasses.dataclass(frozen=True, eq=False)
class AttentionView:
    """Shows every head of a chosen layer, and one of them or their mean in detail.

    Attributes:
        maps: The sublayers to choose from. The first is shown initially.
    """

    maps: Sequence[AttentionMap] = dataclasses.field(repr=False)

    def __post_init__(self) -> None:
        weight_count = sum(attention.pattern.size for attention in self.maps)
        if weight_count > MAX_WEIGHTS:
            raise UserError(
                f"These attention patterns have {weight_count:,} weights, and a view holds {MAX_WEIGHTS:,}. Choose one "
                "sublayer and layer, or a shorter text."
            )

    def to_html(self) -> str:
        """Returns an HTML fragment with its data and its script. A page may have any number of them."""
        groups: dict[str, dict] = {}
        for title, layer, queries, keys, pattern in self.maps:
            group = groups.setdefault(
                title, {"title": title, "queries": list(queries), "keys": list(keys), "layers": []}
            )
            levels = np.rint(np.nan_to_num(pattern).clip(0, 1) * _LEVELS).astype("<u2")
            weights = base64.b64encode(levels.tobytes()).decode()
            group["layers"].append({"layer": int(layer), "headCount": len(pattern), "weights": weights})
        data = html.escape(json.dumps(list(groups.values())))
        return (
            f'<div class="t5peek-attention" data-groups="{data}">This view needs JavaScript. In a notebook, run the '
            f"cell again or trust the notebook.</div><script>{read_attention_script()}</script>"
        )

    def _repr_html_(self) -> str:
        return self.to_html()
