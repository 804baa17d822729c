"""The table reader that every input shares, and its formats: delimited text, JSON, Parquet and Excel."""
