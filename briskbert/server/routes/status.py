"""The routes that run no model: the page, the health check, the metrics and the description of all routes."""

import base64
import hashlib
import pkgutil
import re
from functools import cache
from pathlib import Path
from typing import Any

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from briskbert.server.call import Call
from briskbert.server.metrics import REGISTRY
from briskbert.server.routes.route import Content, Route


@cache
def _page() -> Content:
    """The policy lets the page run its own script and style, and reach this server alone."""
    html = Path(__file__).parents[1].joinpath("page.html").read_bytes()
    style, script = (
        base64.b64encode(hashlib.sha256(part).digest()).decode()
        for _, part in re.findall(rb"<(style|script)>(.*?)</\1>", html, re.DOTALL)
    )
    policy = (
        f"default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return Content(html, {"content-type": "text/html; charset=utf-8", "content-security-policy": policy})


async def page(call: Call) -> Content:
    """A page on which to try the models."""
    return _page()


async def health(call: Call) -> dict[str, str]:
    """The server listens only once its models are ready. This needs no key, and answers under any load."""
    return {"status": "ok"}


async def metrics(call: Call) -> Content:
    """Counts and times, for Prometheus."""
    return Content(generate_latest(REGISTRY), {"content-type": CONTENT_TYPE_PLAIN_0_0_4})


async def description(call: Call) -> dict[str, Any]:
    """This description."""
    described: dict[str, Any] = pkgutil.resolve_name("briskbert.server.openapi:describe")(call.models)
    return described


ROUTES = (
    Route("/", page, needs_key=False),
    Route("/health", health, needs_key=False),
    Route("/metrics", metrics),
    Route("/openapi.json", description),
)
