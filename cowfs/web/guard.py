"""Who may use the page: the token, the Host and Origin checks, and the headers of every reply."""

import secrets

from flask import Request, Response

from cowfs.errors import CowfsError

# With Trusted Types required and no policy allowed, the browser refuses to parse any string as markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_HINT = "open the address that `cowfs ui` printed"


class Guard:
    """Admits only requests that carry this server's secret token and come from its own page.

    The token is part of every URL rather than a cookie, because a browser would send a cookie to every other
    port of 127.0.0.1 too.
    """

    def __init__(self, port: int) -> None:
        self.token = secrets.token_urlsafe(24)
        self._origin = f"http://127.0.0.1:{port}"
        self.url = f"{self._origin}/?token={self.token}"
        self._hosts = {f"{name}:{port}".removesuffix(":80") for name in ("127.0.0.1", "localhost")}
        self._tickets: set[str] = set()

    def single_use_url(self) -> str:
        """Returns an address that works once.

        It is for the browser's command line, which every user of the machine can read, and so must not hold
        the token.
        """
        ticket = secrets.token_urlsafe(24)
        self._tickets.add(ticket)
        return f"{self._origin}/?ticket={ticket}"

    def redeem(self, ticket: str) -> bool:
        try:
            self._tickets.remove(ticket)
        except KeyError:
            return False
        return True

    def check_sender(self, request: Request) -> None:
        host = request.headers.get("Host", "").lower()
        if host not in self._hosts:
            raise CowfsError("forbidden", f"the page is not served under the host {host!r}", _HINT)
        origin = request.headers.get("Origin")
        if origin != f"http://{host}" and (origin is not None or request.method not in ("GET", "HEAD")):
            raise CowfsError("forbidden", "the request did not come from the cowfs page", _HINT)

    def check_token(self, request: Request) -> None:
        given = request.args.get("token", "") if request.path == "/" else request.path.split("/")[1]
        if not secrets.compare_digest(given.encode(), self.token.encode()):
            raise CowfsError("forbidden", "the token is missing, or is that of an earlier `cowfs ui`", _HINT)


def add_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    return response
