"""Scores heads and neurons: `studies.importance` and `python -m t5peek.importance`."""
