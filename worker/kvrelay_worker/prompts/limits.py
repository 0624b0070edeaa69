"""The limits on a request's shape, and the one reader of the JSON in it."""

import json
from typing import Any

from kvrelay.errors import InvalidRequestError

MAX_MESSAGES = 16_384
MAX_TOOLS = 512
# Of one schema, grammar or regex.
MAX_CONSTRAINT_BYTES = 256 * 1024
# Of the grammar made from all of them.
MAX_GRAMMAR_BYTES = 2 * 1024 * 1024
# Converting GBNF takes time quadratic in this.
MAX_GBNF_RULES = 1000
MAX_JSON_DEPTH = 64
MAX_PROMPT_CHARS = 32 * 1024 * 1024


def check_size(text: str, field: str) -> None:
    if (size := len(text.encode())) > MAX_CONSTRAINT_BYTES:
        raise InvalidRequestError(f"{field} takes {size} bytes, and the limit is {MAX_CONSTRAINT_BYTES}", field=field)


def json_object(text: str, field: str) -> dict[str, Any]:
    """Parses a JSON object that every later step can take, or raises InvalidRequestError for `field`."""
    too_deep = InvalidRequestError(f"{field} is nested more than {MAX_JSON_DEPTH} levels deep", field=field)
    try:
        value = json.loads(text)
        # Python reads NaN and lone surrogates, which no later step can take.
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise InvalidRequestError(f"{field} is not valid JSON: {error}", field=field) from None
    if not isinstance(value, dict):
        raise InvalidRequestError(f"{field} must be a JSON object", field=field)
    level: list[Any] = [value]
    for _ in range(MAX_JSON_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
        if not level:
            return value
    raise too_deep
