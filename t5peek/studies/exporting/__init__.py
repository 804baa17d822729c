"""Writes a round of a pruning run as a smaller model: `python -m t5peek.export`."""
