"""The effects of corpus statistics on predictions: `studies.causal` and `python -m t5peek.causal`."""
