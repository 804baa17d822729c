"""Text to token ids and back: the `Tokenizer` protocol, its implementations, and prompts."""
