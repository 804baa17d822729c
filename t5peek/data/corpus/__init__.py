"""Reads text corpora, and counts the sentences that mention facts."""
