"""Answers questions and grades the answers: `studies.answer` and `python -m t5peek.answer`."""
