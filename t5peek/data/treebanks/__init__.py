"""Sentences with labelled words, and their readers."""
