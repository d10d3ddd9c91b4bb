"""Who may ask: by the key, by the page that a browser asks from, and by the name under which the server was reached."""

import hmac
import ipaddress
import re
from collections.abc import Mapping
from dataclasses import dataclass

from briskbert.server.refusal import Refusal

_PORT = re.compile(r":\d*$")


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def host_of(authority: str) -> str:
    return _PORT.sub("", authority).lower()


@dataclass(frozen=True)
class Access:
    key: bytes | None
    hosts: frozenset[str] | None  # the names that are allowed beside this machine's own, or None for any
    origins: frozenset[str]

    def check_host(self, headers: Mapping[str, str]) -> None:
        """Any web page can point a name of its own at 127.0.0.1, and its requests then count as of the same origin."""
        host = host_of(headers.get("host", "localhost"))
        if self.hosts is not None and host not in self.hosts and not is_loopback(host):
            raise Refusal(
                403, f"This server does not go by the name {host[:100]!r}. Start it with --allow-host for that."
            )

    def cors_headers(self, headers: Mapping[str, str]) -> dict[str, str]:
        """Refuses a page of another origin outright, as a browser sends some requests without asking first."""
        origin = headers.get("origin", "").lower()
        if not origin or origin.partition("://")[2] == headers.get("host", "").lower():
            return {}
        if origin not in self.origins and "*" not in self.origins:
            raise Refusal(
                403, f"A page from {origin[:100]!r} may not ask this server. Start it with --allow-origin for that."
            )
        return {
            "access-control-allow-origin": origin if origin in self.origins else "*",
            "access-control-allow-headers": "authorization, *",
            "access-control-expose-headers": "*",
            "vary": "origin",
        }

    def check_key(self, headers: Mapping[str, str]) -> None:
        """LlamaIndex's reranker sends the key without `Bearer`."""
        given = re.sub(r"(?i)^bearer +", "", headers.get("authorization", "")).encode("latin-1")
        if self.key is not None and not hmac.compare_digest(given, self.key):
            message = "The API key is missing or wrong. Send the header `Authorization: Bearer KEY`."
            raise Refusal(401, message, {"www-authenticate": "Bearer"})
