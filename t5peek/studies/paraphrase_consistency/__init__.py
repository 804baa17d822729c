"""Agreement between the answers to paraphrases: `studies.consistency` and `python -m t5peek.consistency`."""
