"""Questions from seqio Tasks. This is the only part of `data` that imports seqio and TensorFlow."""
