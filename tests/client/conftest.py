"""The clients are tested against the server tests' fixtures."""

from tests.server.conftest import address, models, server, transport

__all__ = ["address", "models", "server", "transport"]
