"""The notebook API behind `Model`: text in, and `[batch, position, ...]` arrays out."""
