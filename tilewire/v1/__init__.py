"""The public gRPC API, generated from protos/."""
