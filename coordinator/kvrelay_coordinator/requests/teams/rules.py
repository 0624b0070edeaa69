"""Brings one request within its key's priority, max-tokens and private cache."""

from blake3 import blake3

from kvrelay.v1 import inference_pb2 as pb
from kvrelay_common.keys import Key
from kvrelay_coordinator.core.lifecycle.validation import check_salt

_PRIVATE = "kvrelay-private:"


def priority(key: Key, request: pb.GenerateRequest | pb.EmbedRequest | pb.RerankRequest) -> int:
    """The request's own priority, unless that would go sooner than its key's."""
    if key.priority is None:
        return request.priority
    return max(request.priority, key.priority) if request.HasField("priority") else key.priority


def cache_salt(key: Key, given: str) -> str:
    """The salt that workers get. No salt that one key gives comes out as a salt of another key's private cache.

    It follows from the key's name, so that all coordinators agree, and a new secret keeps the cache.
    """
    check_salt(given)
    if not key.private_cache and not given.startswith(_PRIVATE):
        return given
    return f"{_PRIVATE}{key.name if key.private_cache else ''}:{blake3(given.encode()).hexdigest(16)}"


def confine(key: Key, request: pb.GenerateRequest) -> None:
    """Applies all three rules to a request. An answer that reaches max-tokens ends as at its own limit."""
    request.priority, request.cache_salt = priority(key, request), cache_salt(key, request.cache_salt)
    if key.max_tokens and (not request.HasField("max_tokens") or request.max_tokens > key.max_tokens):
        request.max_tokens = key.max_tokens
