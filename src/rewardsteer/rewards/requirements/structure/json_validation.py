"""Checks finished JSON against its schema, independently of the grammar in which it was written."""

import json
import math
import time
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any

import regex

from rewardsteer.errors import InputError
from rewardsteer.rewards.requirements.structure.json_syntax import FORMATS, Schema

VALIDATION_SECONDS = 1.0

_deadline: ContextVar[float] = ContextVar("deadline")


def check_schema(schema: Schema) -> None:
    """Raise unless `schema` is a JSON Schema."""
    import jsonschema

    try:
        _dialect(schema).check_schema(schema, format_checker=None)
    except jsonschema.SchemaError as error:
        raise InputError(f"The JSON schema is not valid at {error.json_path}: {error.message[:200]}.") from None


def load_strictly(text: str) -> Any:
    """The value of `text`. Python's parser would take NaN and infinities, which JSON does not have."""
    return json.loads(text, parse_float=_finite, parse_constant=_finite)


def validates(source: str, value: Any) -> bool:
    """Whether `value` meets the schema that is written in `source`."""
    from referencing.exceptions import Unresolvable

    _deadline.set(time.thread_time() + VALIDATION_SECONDS)
    try:
        return bool(_validator(source).is_valid(value))
    except RecursionError:
        return False
    except TimeoutError:
        raise InputError("The JSON schema took over a second on one answer: simplify its patterns.") from None
    except (Unresolvable, regex.error) as error:
        raise InputError(f"The JSON schema cannot be checked: {str(error)[:200]}.") from None


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number


def _dialect(schema: Schema) -> Any:
    import jsonschema

    named = schema if isinstance(schema.get("$schema"), str) else {}
    return jsonschema.validators.validator_for(named, default=jsonschema.Draft202012Validator)


@lru_cache(256)
def _validator(source: str) -> Any:
    """Its registry is empty, so it fetches nothing. A nested `$schema` would switch to a validator with no deadline."""
    import jsonschema
    import referencing

    schema = json.loads(source, object_hook=_without_dialect)
    formats = jsonschema.FormatChecker(())
    known = jsonschema.Draft202012Validator.FORMAT_CHECKER.checkers
    formats.checkers = {name: known[name] for name in FORMATS if name in known}
    return _with_deadline(_dialect(json.loads(source)))(schema, registry=referencing.Registry(), format_checker=formats)


def _without_dialect(node: Schema) -> Schema:
    return {key: value for key, value in node.items() if key != "$schema" or not isinstance(value, str)}


@cache
def _with_deadline(dialect: Any) -> Any:
    """Patterns and references are what can take exponential time."""
    import jsonschema

    def pattern(validator: Any, source: str, value: Any, _: Schema) -> Iterator[Exception]:
        if isinstance(value, str) and not regex.search(source, value, timeout=_seconds_left(), concurrent=True):
            yield jsonschema.ValidationError(f"does not match {source}")

    def reference(*arguments: Any) -> Any:
        _seconds_left()
        return dialect.VALIDATORS["$ref"](*arguments)

    return jsonschema.validators.extend(dialect, {"pattern": pattern, "$ref": reference})  # type: ignore[no-untyped-call]


def _seconds_left() -> float:
    if (left := _deadline.get() - time.thread_time()) <= 0:
        raise TimeoutError
    return left
