"""Greedy decoding: a state pytree, a pure step, and a scheduler that runs on the host."""
