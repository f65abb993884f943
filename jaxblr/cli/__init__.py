"""The `jaxblr` command."""

from jaxblr.cli.app import execute, main

__all__ = ["execute", "main"]
