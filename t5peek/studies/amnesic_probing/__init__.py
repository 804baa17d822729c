"""Tests whether a model uses a property that it encodes: `studies.amnesic` and `python -m t5peek.amnesic`."""
