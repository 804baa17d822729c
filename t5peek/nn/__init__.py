"""The T5 network, its configuration, and the hooks that edit or read its activations."""
