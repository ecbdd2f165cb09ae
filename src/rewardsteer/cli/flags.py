"""Flags made from the settings' declarations, and the way back from what was parsed."""

import argparse
from collections.abc import Mapping
from typing import Any

from rewardsteer.config.documents import with_documents
from rewardsteer.config.models import MODEL_SETTINGS
from rewardsteer.config.run_config import RUN_SETTINGS, STEERING_SETTINGS
from rewardsteer.core.settings import Setting, read_settings
from rewardsteer.request.options import OPTION_SETTINGS

GROUPS = {"steering": STEERING_SETTINGS, "sampling": OPTION_SETTINGS, "models": MODEL_SETTINGS}


def add_run_flags(parser: argparse.ArgumentParser, repeated: tuple[str, ...] = ()) -> None:
    """A flag for each setting of a run. Those in `repeated` collect a list, though a run takes one value."""
    for title, settings in GROUPS.items():
        add_flags(
            parser, {name: _repeated(each) if name in repeated else each for name, each in settings.items()}, title
        )


def add_model_flags(parser: argparse.ArgumentParser, *names: str) -> None:
    """The flags of some of the models' settings, such as "device" and "dtype"."""
    add_flags(parser, {name: MODEL_SETTINGS[name] for name in names}, "models")


def add_flags(parser: argparse.ArgumentParser, settings: Mapping[str, Setting], title: str) -> None:
    """A flag for each setting, under a heading. A flag that is left out gives None."""
    group = parser.add_argument_group(title)
    for name, setting in settings.items():
        group.add_argument(f"--{name.replace('_', '-')}", help=setting.help.text, default=None, **_reading(setting))


def given(arguments: argparse.Namespace, settings: Mapping[str, Setting] = RUN_SETTINGS) -> dict[str, Any]:
    """The values of those flags that were set."""
    values = with_documents({name: getattr(arguments, name, None) for name in settings})
    return read_settings(values, settings, "the flags")


def _repeated(setting: Setting) -> Setting:
    return setting._replace(many=True)


def _reading(setting: Setting) -> dict[str, Any]:
    if setting.kind is bool:
        return {"action": "store_true" if setting.default is False else argparse.BooleanOptionalAction}
    return {
        "action": "append" if setting.many else "store",
        "type": setting.kind if setting.kind in (int, float) else str,
        "metavar": setting.help.metavar,
    }
