"""An HTTP server for the front page and the reports, on loopback with basic authentication."""

import base64
import contextlib
import hmac
import re
import threading
from collections.abc import Iterator
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import override
from urllib.parse import urlsplit

from nightrec.schemas import NightrecError, layout
from nightrec.tasks.runtime.server import LOOPBACK
from nightrec.tasks.store import Store, releases

_SOCKET_TIMEOUT_SECONDS = 30
_REPORT_KEY = re.compile(layout.get_release_key(f"({layout.RELEASE_ID})", re.escape(layout.REPORT)))
_RESPONSE_HEADERS = {
    "Content-Type": "text/html; charset=utf-8",
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
    "WWW-Authenticate": 'Basic realm="nightrec", charset="UTF-8"',
}


@contextlib.contextmanager
def serve_pages(store: Store, password: str, port: int) -> Iterator[str]:
    """Serve the front page and the reports of `store` over HTTP, from a background thread.

    Args:
        store: The store that contains the pages.
        password: The credentials for basic authentication, as `name:secret`.
        port: The preferred port. If `port` is in use, a free port is chosen.

    Yields:
        The base URL.
    """
    expected_authorization = b"Basic " + base64.b64encode(password.encode())

    class PageHandler(BaseHTTPRequestHandler):
        timeout = _SOCKET_TIMEOUT_SECONDS

        def do_GET(self) -> None:
            authorization = self.headers.get("Authorization", "").encode()
            if hmac.compare_digest(authorization, expected_authorization):
                status, body = _read_page(store, urlsplit(self.path).path.removeprefix("/"))
            else:
                status = HTTPStatus.UNAUTHORIZED
                body = (
                    b"Enter the Prefect UI's password. The user name is the part before its colon."
                )
            self.send_response(status)
            for name, value in _RESPONSE_HEADERS.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        @override
        def log_message(self, *_: object) -> None:
            pass  # No access log.

    try:
        server = ThreadingHTTPServer((LOOPBACK, port), PageHandler)
    except OSError:
        server = ThreadingHTTPServer((LOOPBACK, 0), PageHandler)
    with server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://{LOOPBACK}:{server.server_port}"
        finally:
            server.shutdown()


def _read_page(store: Store, key: str) -> tuple[HTTPStatus, bytes]:
    """Return the HTTP status and body for `key`. Only the front page and reports are served."""
    page = None
    try:
        if key in ("", layout.FRONT_PAGE):
            page = store.read(layout.FRONT_PAGE)
        elif match := _REPORT_KEY.fullmatch(key):
            release = releases.get_newest_revision(store, match[1])
            page = store.read(layout.get_release_key(release, layout.REPORT))
    except NightrecError:
        return HTTPStatus.BAD_GATEWAY, b"The store is unavailable. Try again."
    if page is None:
        return (
            HTTPStatus.NOT_FOUND,
            b"There is no such page. Either no run has ended yet, or the release has expired.",
        )
    return HTTPStatus.OK, page
