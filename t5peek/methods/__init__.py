"""Algorithms on a `Model`: importance scores, refitting, activation patching and concept erasure."""
