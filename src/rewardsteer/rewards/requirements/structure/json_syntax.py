"""The grammar in which answers to a JSON schema are written."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from rewardsteer.errors import InputError
from rewardsteer.rewards.requirements.structure.syntax import Syntax

if TYPE_CHECKING:
    from llguidance._lib import JsonCompileOptions

Schema = dict[str, Any]

FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")
# Models write JSON on one line or indented, and both are allowed. Unbounded whitespace would let them stall.
LAYOUT: "JsonCompileOptions" = {
    "whitespace_pattern": r" |\n[ \t]{0,40}",
    "lenient": False,
    "coerce_one_of": False,
}
_COMBINING = {"allOf", "anyOf", "oneOf", "$ref"}
_OPENING = {"additionalProperties", "patternProperties", "minProperties"}


def json_syntax(schema: Schema) -> Syntax:
    """The grammar of `schema`, with no properties beyond those that it lists. Raises if it cannot be enforced."""
    enforceable = _rewritten(schema, _without_unknown_format)
    syntax = _compiled(enforceable)
    if problem := syntax.problem():
        if problem.startswith("oneOf"):
            problem = "oneOf has branches that may overlap, so write anyOf"
        raise InputError(f"The JSON schema cannot be enforced: {problem.rstrip('.')}.")
    closed = _compiled(_rewritten(enforceable, _closed))
    return syntax if '"allOf"' in syntax.source or closed.problem() else closed


def _compiled(schema: Schema) -> Syntax:
    from llguidance import LLMatcher

    try:
        return Syntax(LLMatcher.grammar_from_json_schema(schema, overrides=LAYOUT))
    except ValueError as error:
        raise InputError(f"The JSON schema cannot be read: {error}.") from None


def _rewritten(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """`schema` with `change` applied to it and to the schemas inside it."""
    if isinstance(schema, list):
        return [_rewritten(each, change) for each in schema]
    if not isinstance(schema, dict):
        return schema
    inner = {}
    for key, value in schema.items():
        if key in ("properties", "patternProperties", "$defs", "definitions") and isinstance(value, dict):
            inner[key] = {name: _rewritten(each, change) for name, each in value.items()}
        elif key in ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"):
            inner[key] = _rewritten(value, change)
    return change(schema | inner)


def _without_unknown_format(schema: Schema) -> Schema:
    """The standard makes a format that a validator does not know a mere remark."""
    return {key: value for key, value in schema.items() if key != "format" or value in FORMATS}


def _closed(schema: Schema) -> Schema:
    """A schema allows unlisted properties unless it says otherwise, and a small model invents them without end."""
    listed = schema.get("properties")
    if not listed or schema.keys() & (_COMBINING | _OPENING) or not set(schema.get("required", ())) <= set(listed):
        return schema
    return schema | {"additionalProperties": False}
