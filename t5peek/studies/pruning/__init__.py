"""Masks heads or neurons round by round: `studies.prune` and `python -m t5peek.prune`."""
