"""Runs the paper's studies on several models and tasks, and tests its claims: `python -m t5peek.batch`."""
