"""Maps the gradient of the loss over the weight matrices: `studies.gradients` and `python -m t5peek.gradients`."""
