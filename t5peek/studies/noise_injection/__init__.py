"""Measures answer quality under noise: `studies.noise` and `python -m t5peek.noise`."""
