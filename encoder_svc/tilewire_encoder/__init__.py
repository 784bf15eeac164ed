"""The encoder: pixels to embeddings."""
