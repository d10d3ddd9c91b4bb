"""A request that gets an error in place of an answer."""

from http import HTTPStatus


class Refusal(Exception):
    """The message goes to the client alone, so it may quote the request. It is never logged."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.message, self.headers = status, message, headers or {}

    @property
    def kind(self) -> str:
        """As text-embeddings-inference names it, where it has such an error."""
        named = {400: "Validation", 413: "Validation", 422: "Validation", 429: "Overloaded", 500: "Backend"}
        return named.get(self.status) or HTTPStatus(self.status).phrase.replace(" ", "")
