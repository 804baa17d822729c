"""Finds the likeliest of a list of answers, by best-first search over a trie of their tokens."""
