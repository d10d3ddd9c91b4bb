"""A list in a table's cell, as JSON, Python or NumPy wrote it."""

import ast
import json
import re
from typing import Any

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
_ITEM = re.compile(rf"{_QUOTED}|[^\s,'\"]++", re.DOTALL)


def as_list(value: Any) -> list[Any] | None:
    """None for a cell that holds no list."""
    if isinstance(value, list):
        return value
    text = value.strip() if isinstance(value, str) else ""
    if not (text.startswith("[") and text.endswith("]")):
        return None
    try:
        return list(json.loads(text))
    except (ValueError, RecursionError):
        pass
    try:
        if text[1:].lstrip().startswith(("[", "(", "{")):
            return list(ast.literal_eval(text))
        # Item by item, as NumPy leaves out the commas, and Python would join its strings into one.
        items = _ITEM.findall(text[1:-1])
        if not any(item[0] in "'\"" for item in items):
            return [item.strip() for item in text[1:-1].split(",")] if "," in text else items
        if all(item[0] in "'\"" for item in items):
            return [ast.literal_eval(item) for item in items]
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        pass
    return None
