"""Texts with `{fields}` to fill in."""

import re
from collections.abc import Mapping


def fill(template: str, fields: Mapping[str, str]) -> str:
    """`template` with these fields filled in. Other braces stay, and braces in a field's text are never read."""
    return re.sub(r"\{(\w+)\}", lambda match: fields.get(match[1], match[0]), template)
