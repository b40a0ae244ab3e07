"""The scope of a request in the prefix cache, which decides which clients may reuse each other's prompts."""

import hashlib
import json


def cache_scope(api_key: str | None, **labels: str | int) -> bytes:
    """Returns a digest that two requests have in common only if their key and all their labels are the same.

    `labels` are the request's fields that name its user, such as `cache_salt`. A digest keeps long ones out of memory.
    """
    return hashlib.sha256(json.dumps([api_key, labels], sort_keys=True).encode()).digest()
