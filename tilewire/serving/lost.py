"""An error that no single request is to blame for."""

from tilewire.errors import StartupError


class ReplicaLostError(StartupError):
    """Its device or its group cannot take another step, so the process ends, to be replaced."""
