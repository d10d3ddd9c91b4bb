"""Text on its way to a terminal or a log."""

import os
import re

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD)$")
_SECRET = re.compile(
    r"\bhf_[A-Za-z0-9]{20,}|(?<=://)[^/@\s]+(?=@)|(?i:(?<=token=)|(?<=key=)|(?<=signature=))[^&\s'\"]+"
)
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Without credentials, which a library's complaint may quote, and without a user's text steering the terminal."""
    for name, value in os.environ.items():
        if len(value) >= 8 and _SECRET_NAME.search(name):
            text = text.replace(value, "***")
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], _SECRET.sub("***", text))
