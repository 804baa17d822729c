"""The `explain` command and `studies.explain_answer`."""
