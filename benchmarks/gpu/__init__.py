"""The GPU benchmark of `make gpu-check`."""
