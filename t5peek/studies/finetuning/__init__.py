"""Training, with evaluations at checkpoints: `studies.finetune` and `python -m t5peek.finetune`."""
