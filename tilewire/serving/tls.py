"""Certificates, for the public doors and for mutual TLS between tiers."""

import ipaddress
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import grpc

from tilewire.errors import StartupError
from tilewire.settings import TierSettings

# Replicas are found by addresses that change, so their certificates all bear one name.
TIER_NAME = "tilewire"


@dataclass(frozen=True)
class Identity:
    """A certificate with its key, and the authorities that a peer's must come from, if any."""

    chain: bytes
    key: bytes = field(repr=False)
    authorities: bytes | None
    context: ssl.SSLContext

    @classmethod
    def load(
        cls, prefix: str, certfile: Path | None, keyfile: Path | None, ca_certs: Path | None = None
    ) -> Self | None:
        """`prefix` begins the flags' names. OpenSSL checks the files, as gRPC would not say why."""
        if certfile is None:
            if keyfile or ca_certs:
                raise StartupError(f"TLS needs --{prefix}-certfile too")
            return None
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            context.load_cert_chain(certfile, keyfile, password="")
        except OSError as error:
            raise StartupError(
                f"--{prefix}-certfile and --{prefix}-keyfile must be a PEM certificate and its own "
                f"key, without a passphrase ({error})"
            ) from None
        try:
            if ca_certs:
                context.load_verify_locations(ca_certs)
        except OSError as error:
            raise StartupError(f"--{prefix}-ca-certs has no PEM certificate ({error})") from None
        authorities = ca_certs.read_bytes() if ca_certs else None
        return cls(certfile.read_bytes(), (keyfile or certfile).read_bytes(), authorities, context)

    @classmethod
    def between_tiers(cls, settings: TierSettings) -> Self | None:
        if settings.tier_certfile and not settings.tier_ca_certs:
            raise StartupError("TLS between tiers is mutual, so it needs --tier-ca-certs too")
        return cls.load(
            "tier", settings.tier_certfile, settings.tier_keyfile, settings.tier_ca_certs
        )

    def for_server(self) -> grpc.ServerCredentials:
        return grpc.ssl_server_credentials(
            [(self.key, self.chain)], self.authorities, require_client_auth=bool(self.authorities)
        )

    def for_channel(self) -> grpc.ChannelCredentials:
        return grpc.ssl_channel_credentials(self.authorities, self.key, self.chain)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
