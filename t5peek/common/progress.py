"""Progress bars, and the logger for progress messages. Commands write both to standard error."""

import logging
import sys

from tqdm.auto import tqdm

logger = logging.getLogger("t5peek")


def create_progress_bar(description: str, total: int, unit: str = "question") -> tqdm:
    """Returns a bar that stays hidden for the first second, and redraws every 30 s if it goes to a log file.

    Args:
        description: The text before the bar.
        total: The number of items.
        unit: The name of one item.
    """
    is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
    interval = 0.2 if is_interactive else 30.0
    return tqdm(desc=description, total=total, unit=unit, leave=False, delay=max(interval, 1.0), mininterval=interval)
