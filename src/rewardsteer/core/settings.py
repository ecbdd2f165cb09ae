"""Settings that are declared once, as fields of a dataclass, and reach flags, TOML, rows and HTTP bodies from there."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import fields
from types import NoneType, UnionType
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

from rewardsteer.errors import InputError

NAMES_OF_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a JSON object"}
_FROM_TEXT: dict[type, Callable[[str], object]] = {
    bool: lambda text: json.loads(text.lower()),
    int: int,
    float: float,
    dict: json.loads,
}


class Help(NamedTuple):
    """What `--help` says of a field. Put it in the field's `Annotated` type."""

    metavar: str
    text: str


class Setting(NamedTuple):
    """One value that a user can set. Its `kind` is one of `NAMES_OF_KINDS`, or `object` if its owner reads it."""

    kind: type
    help: Help = Help("", "")
    many: bool = False  # It takes a list, or one value alone.
    default: object = None

    def read(self, name: str, value: object) -> Any:
        """`value` as this setting's kind. Any kind may also come as text, as on a command line."""
        if self.many:
            return [self._read_one(f"Each of {name}", each) for each in listed(value)]
        return self._read_one(name, value)

    def _read_one(self, name: str, value: Any) -> Any:
        try:
            read = self._converted(value)
        except (ValueError, OverflowError, RecursionError) as error:
            cause = f" ({error})" if self.kind is dict else ""
            raise InputError(f"{name} must be {NAMES_OF_KINDS[self.kind]}, not {value!r:.60}{cause}.") from None
        if not isinstance(read, self.kind) or (isinstance(read, bool) and self.kind is int):
            raise InputError(f"{name} must be {NAMES_OF_KINDS[self.kind]}, not {value!r:.60}.")
        return read

    def _converted(self, value: object) -> object:
        if isinstance(value, str) and self.kind in _FROM_TEXT:
            return _FROM_TEXT[self.kind](value)
        return float(value) if type(value) is int and self.kind is float else value


def settings_in(declaration: type) -> dict[str, Setting]:
    """The settings that the fields of a dataclass declare."""
    hints = get_type_hints(declaration, include_extras=True)
    return {each.name: _setting(hints[each.name], each.default) for each in fields(declaration)}


def read_settings(given: Mapping[str, Any], known: Mapping[str, Setting], where: str) -> dict[str, Any]:
    """The values that are set, each as its setting's kind. None, an empty list and a switch left off set nothing."""
    check_keys(given, known, where)
    values = {name: known[name].read(name, value) for name, value in given.items() if value is not None}
    return {name: value for name, value in values.items() if _is_set(value, known[name])}


def check_keys(given: Iterable[object], known: Collection[str], where: str) -> None:
    """Refuse a key that is not `known`."""
    for key in given:
        if key not in known:
            raise InputError(f"Unknown key {key!r:.80} in {where}: choose from {', '.join(known)}.")


def listed(value: object) -> list[Any]:
    """The items of a list, or one value as a list."""
    return list(value) if isinstance(value, list | tuple | set) else [value]


def _setting(annotated: Any, default: object) -> Setting:
    annotation, help = get_args(annotated)
    if get_origin(annotation) is tuple:
        return Setting(get_args(annotation)[0], help, many=True)
    kinds = get_args(annotation) if get_origin(annotation) is UnionType else (annotation,)
    kind = next(each for each in kinds if each is not NoneType)
    return Setting(get_origin(kind) or kind, help, default=default)


def _is_set(value: object, setting: Setting) -> bool:
    return bool(value) if setting.many or setting.default is False else True
