"""Attributes one answer to the components and the input tokens of a model."""
