"""Serves a request that asks to upgrade its connection as if it had not asked.

Java's HttpClient and `curl --http2` send `Upgrade: h2c` with every request over plain HTTP. httptools then takes the
body for the start of the new protocol, and uvicorn drops it.
"""

from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


class NoUpgradeProtocol(HttpToolsProtocol):
    """Skips a head that has `Upgrade`, which its parser then reads again without that header."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.parser: Any = _Parser(self)

    @property
    def is_asked_to_upgrade(self) -> bool:
        return self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers)

    def on_headers_complete(self) -> None:
        if not self.is_asked_to_upgrade:
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        if not self.is_asked_to_upgrade:
            super().on_message_complete()

    def plain_head(self) -> bytes:
        """The head that was just read, without `Upgrade`."""
        first = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        headers = (b"%s: %s" % header for header in self.headers if header[0] != b"upgrade")
        return b"\r\n".join((first, *headers, b"", b""))


class _Parser:
    """httptools' parser, which starts afresh after a head that asks for an upgrade."""

    def __init__(self, protocol: NoUpgradeProtocol) -> None:
        self._protocol, self._parser = protocol, protocol.parser

    def __getattr__(self, name: str) -> Any:
        return getattr(self._parser, name)

    def feed_data(self, data: bytes) -> None:
        while True:
            try:
                self._parser.feed_data(data)
                return
            except httptools.HttpParserUpgrade as upgrade:
                if not self._protocol.is_asked_to_upgrade:
                    raise  # a CONNECT
                data = self._protocol.plain_head() + data[upgrade.args[0] :]
            self._parser = httptools.HttpRequestParser(self._protocol)
