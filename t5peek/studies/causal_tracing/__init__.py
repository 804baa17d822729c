"""Locates where a fact is recalled, by causal tracing: `studies.trace` and `python -m t5peek.trace`."""
