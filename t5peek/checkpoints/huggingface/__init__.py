"""The Hugging Face format: hub downloads, the reader with its three weight file formats, and the writer."""
