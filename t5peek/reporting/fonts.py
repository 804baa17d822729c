"""A small copy of the default font, for fast PDF output.

Matplotlib parses and subsets the complete font for each PDF file, which takes three times as long as drawing a panel.
"""

import atexit
import functools
import tempfile
from collections.abc import Iterable
from pathlib import Path

import matplotlib
from fontTools import subset
from matplotlib import font_manager
from matplotlib.artist import Artist
from matplotlib.text import Text

_DEFAULT_FAMILY = "DejaVu Sans"
_SUBSET_FAMILY = "t5peek subset"
# Printable ASCII, the newline, the minus sign of tick labels and SentencePiece's word boundary.
_SUBSET_CHARACTERS = frozenset(map(chr, range(32, 127))) | set("\n\N{MINUS SIGN}\N{LOWER ONE EIGHTH BLOCK}")


def select_font_families(artists: Iterable[Artist]) -> list[str]:
    """Selects the fonts for a PDF file.

    Args:
        artists: Everything that the file shows.

    Returns:
        The value for `rcParams["font.sans-serif"]`: the subset if it can draw all text, otherwise the current value.
    """
    families = matplotlib.rcParams["font.sans-serif"]
    texts = [text for artist in artists for text in artist.findobj(Text)]
    if families[0] != _DEFAULT_FAMILY or not all(map(_is_covered_by_subset, texts)):
        return families
    _register_subset()
    return [_SUBSET_FAMILY]


def _is_covered_by_subset(text: Text) -> bool:
    is_regular = text.get_fontweight() == "normal" and text.get_fontstyle() == "normal"
    return is_regular and _SUBSET_CHARACTERS.issuperset(text.get_text())


@functools.cache
def _register_subset() -> None:
    options = subset.Options(hinting=False, legacy_kern=True, notdef_outline=True)
    options.drop_tables += ["FFTM", "GDEF", "GPOS", "GSUB", "MATH"]
    subsetter = subset.Subsetter(options)
    subsetter.populate(text="".join(_SUBSET_CHARACTERS))
    source_path = Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf")
    with subset.load_font(source_path, options) as font:
        subsetter.subset(font)
        with tempfile.NamedTemporaryFile(prefix="t5peek-", suffix=".ttf", delete=False) as file:
            font.save(file)
    atexit.register(Path(file.name).unlink, missing_ok=True)
    entry = font_manager.FontEntry(fname=file.name, name=_SUBSET_FAMILY, size="scalable")
    font_manager.fontManager.ttflist.append(entry)
