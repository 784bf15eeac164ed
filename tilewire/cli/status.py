"""`tilewire status`: asks a gateway what it sees."""

import http.client
import json
import ssl
import sys
import urllib.error
import urllib.request
from pathlib import Path
from typing import Any

import click

from tilewire.cli.flag_types import INPUT_FILE
from tilewire.cli.flags import flag

_SECONDS = 10


@click.command(params=[flag("api_key", help="The gateway's key, if it has any.")])
@click.argument("url", default="http://127.0.0.1:8000")
@click.option(
    "--tls-ca-file",
    envvar=["TILEWIRE_TLS_CA_FILE"],
    type=INPUT_FILE,
    help="The authority of an https URL's certificate. By default, the system's.",
)
@click.option(
    "--format",
    type=click.Choice(["table", "json"]),
    default="table",
    envvar=["TILEWIRE_FORMAT"],
    help="How to print it.",
)
def status(url: str, api_key: tuple[str, ...], tls_ca_file: Path | None, format: str) -> None:
    """Show each replica's state and load.

    URL is a gateway's. The exit status is 1 unless a request could be served.
    """
    report = _ask(url if "://" in url else f"http://{url}", api_key, tls_ca_file)
    print(json.dumps(report, indent=2) if format == "json" else _table(report))
    sys.exit(1 if report["problem"] else 0)


def _ask(url: str, keys: tuple[str, ...], ca_file: Path | None) -> Any:
    try:
        request = urllib.request.Request(f"{url.rstrip('/').removesuffix('/v1')}/status")
        if keys:
            request.add_unredirected_header("Authorization", f"Bearer {keys[0]}")
        context = ssl.create_default_context(cafile=ca_file)
        no_proxy = urllib.request.ProxyHandler({})  # one that is set for downloads
        opener = urllib.request.build_opener(no_proxy, urllib.request.HTTPSHandler(context=context))
        with opener.open(request, timeout=_SECONDS) as response:
            report = json.load(response)
        if not (isinstance(report, dict) and "replicas" in report):
            raise ValueError("it is not a Tilewire gateway")
    except (OSError, ValueError, http.client.HTTPException) as error:
        # It would quote the bytes that came.
        cause = "it does not speak HTTP/1" if _is_not_http(error) else f"{error!s:.200}"
        sys.exit(f"tilewire: error: {url} gave no status ({cause}); {_remedy(error)}")
    return report


def _is_not_http(error: Exception) -> bool:
    return type(error) in (http.client.BadStatusLine, http.client.UnknownProtocol)


def _remedy(error: Exception) -> str:
    if isinstance(error, urllib.error.HTTPError) and error.code == 401:
        return "give its key as --api-key or TILEWIRE_API_KEY"
    # Bare, it is from reading the authority's file.
    is_untrusted = isinstance(getattr(error, "reason", None), ssl.SSLCertVerificationError)
    if is_untrusted or isinstance(error, ssl.SSLError):
        return "give its authority's PEM file as --tls-ca-file, and use a name in its certificate"
    return (
        "check that a gateway runs there, that this is its --port and not its --grpc-port, "
        "and that the URL has https:// exactly when the gateway has --ssl-certfile"
    )


def _table(report: dict[str, Any]) -> str:
    rows = [("TIER", "ADDRESS", "STATE", "LOAD")]
    for replica in report["replicas"]:
        load = ", ".join(f"{name.replace('_', ' ')} {n:,}" for name, n in replica["load"].items())
        remark = replica["problem"] if replica["state"] in ("down", "mismatched") else load
        rows.append((replica["tier"], replica["address"], replica["state"], remark))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    if problem := report["problem"] or report["image_problem"]:
        state = f"{'not serving' if report['problem'] else 'serving text only'}: {problem}"
    else:
        state = f"serving, with {report['requests']:,} requests under way"
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join([f"{report['model']} is {state}", "", *lines])
