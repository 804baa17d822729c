"""Finds the edges that carry a behaviour: `studies.find_circuit` and `python -m t5peek.circuit`."""
