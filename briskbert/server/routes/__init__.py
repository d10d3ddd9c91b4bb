"""Each protocol's routes. A handler's annotations are the schemas by which it is checked and described."""

from briskbert.server.routes import cohere, hub, openai, own, status, tei

ROUTES = (*own.ROUTES, *openai.ROUTES, *tei.ROUTES, *cohere.ROUTES, *hub.ROUTES, *status.ROUTES)
