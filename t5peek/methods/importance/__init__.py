"""Importance scores of heads and neurons, and rankings by them."""
