"""A schema's fields in words. Shown the schema itself, a small model copies its descriptions as the values."""

import json
from typing import Any

from rewardsteer.rewards.requirements.structure.json_syntax import Schema


class Outline:
    """Lists the fields of one schema. Each definition is spelt out once, so recursion ends."""

    def __init__(self, root: Schema) -> None:
        keys = ("$defs", "definitions")
        self._unseen = {f"#/{key}/{name}": each for key in keys for name, each in _at(root, key).items()}

    def fields(self, schema: Any) -> str:
        """The names of the fields, each with what it holds. It is empty if `schema` has none."""
        properties = _at(self._core(schema), "properties")
        return ", ".join(_with_remarks(name, self._remarks(each)) for name, each in properties.items())

    def _remarks(self, schema: Any) -> list[str]:
        core = self._core(schema)
        options = ", ".join(json.dumps(each, ensure_ascii=False) for each in core.get("enum", ()))
        description = schema.get("description", "") if isinstance(schema, dict) else ""
        return [self.fields(core) or description, options and f"one of {options}"]

    def _core(self, schema: Any) -> Schema:
        """What a reference, a list or an optional value comes down to."""
        if not isinstance(schema, dict):
            return {}
        if "properties" in schema or "enum" in schema:
            return schema
        ways = [each for each in schema.get("anyOf", ()) if each != {"type": "null"}]
        only_way = ways[0] if len(ways) == 1 else None
        return self._core(self._unseen.pop(schema.get("$ref", ""), None) or schema.get("items") or only_way)


def _at(schema: Schema, key: str) -> Schema:
    value = schema.get(key)
    return value if isinstance(value, dict) else {}


def _with_remarks(name: str, remarks: list[str]) -> str:
    said = "; ".join(filter(None, remarks))
    return f"{name} ({said})" if said else name
