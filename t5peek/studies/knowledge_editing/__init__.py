"""Edits and erases facts, and measures what else changes."""
