"""The formats of T5X and of its predecessor, Mesh TensorFlow. Both describe the architecture in a gin file."""
