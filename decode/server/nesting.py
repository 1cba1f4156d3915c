"""Refuses a body with more lists and objects than any request needs, before a parser spends time on building them."""

import re

import numpy as np

from decode.server.errors import ApiError

# The densest chat repeats {"role":"user","content":[]}, which has a list or an object for every 14 bytes. A schema's
# {"type":"null"} has one for every 16.
BYTES_PER_CONTAINER = 12
OTHER_CONTAINERS = 64  # for the fields that a body has once
TEXT_PART_FIELDS = (re.compile(rb'"type"\s*+:\s*+"text"'), re.compile(rb'"text"\s*+:\s*+"'))


def check_nesting(raw: bytes | bytearray, max_prompts: int) -> None:
    """Raises if the body has too many containers. Each prompt may be a list of its own."""
    limit = len(raw) // BYTES_PER_CONTAINER + max_prompts + OTHER_CONTAINERS
    if raw.count(b"[") + raw.count(b"{") <= limit:
        return
    if all(field.search(raw) for field in TEXT_PART_FIELDS):  # A text part's other keys may hold anything.
        return
    found = _count_containers(raw)
    if found > limit:
        message = f"The body has {found} lists and objects, which is more than any request needs. Check its fields."
        raise ApiError(400, message)


def _count_containers(raw: bytes | bytearray) -> int:
    """Counts the opening brackets and braces outside strings."""
    without_escapes = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
    codes = np.frombuffer(without_escapes, dtype=np.uint8)
    in_a_string = np.logical_xor.accumulate(codes == ord('"'))
    opens = (codes == ord("[")) | (codes == ord("{"))
    return int(np.count_nonzero(opens & ~in_a_string))
