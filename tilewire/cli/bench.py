"""`tilewire bench`."""

import click

bench = click.Command("bench")
