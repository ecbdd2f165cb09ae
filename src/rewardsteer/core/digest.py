"""A hash that is the same in every process."""

import hashlib


def digest(*parts: object) -> int:
    """64 bits that depend on `parts` alone, in any process."""
    return int.from_bytes(hashlib.blake2b(ascii(parts).encode(), digest_size=8).digest())
