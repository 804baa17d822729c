"""Runs a loaded model on a device mesh: batching, teacher forcing, decoding, candidate search and training."""
