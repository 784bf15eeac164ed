"""The decoder: prompts and embeddings to tokens."""
