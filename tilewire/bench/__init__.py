"""A load generator for any OpenAI-compatible server, and for Tilewire's gRPC API."""
