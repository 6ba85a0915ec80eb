"""Reads ``HISTOSTORE_*`` from a Django project's settings."""

import difflib
from collections.abc import Mapping
from typing import Any

from django.conf import settings as django_settings
from django.core import checks
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import import_string

from histostore import settings
from histostore.process.runtime import restart
from histostore.recording.attempts import Attempts

_PREFIX = "HISTOSTORE_"
_KNOWN = (*settings.VARIABLES.values(), "HISTOSTORE_AUTHORIZE", "HISTOSTORE_TASKS")
_TASK_OPTIONS = ("supervisor", "ignore", "name", "tenant")


def apply_settings() -> None:
    values = {name: getattr(django_settings, name, None) for name in settings.VARIABLES.values()}
    if settings.set_project(values):
        restart()


def follow_change(setting: str, **_: Any) -> None:
    """For ``override_settings``."""
    if setting.startswith(_PREFIX):
        apply_settings()


def function_in(value: Any, setting: str) -> Any:
    """Take a function or its dotted path, since settings.py cannot import models."""
    try:
        function = import_string(value.strip()) if isinstance(value, str) else value
    except ImportError as error:
        raise ImproperlyConfigured(f"{setting} cannot be imported: {error}") from error
    if function is not None and not callable(function):
        raise ImproperlyConfigured(f"{setting} must be a function or its path, not {value!r}")
    return function


def task_options() -> Attempts:
    options = getattr(django_settings, "HISTOSTORE_TASKS", None) or {}
    if not isinstance(options, Mapping):
        raise ImproperlyConfigured(f"HISTOSTORE_TASKS must be a dictionary, not {options!r}")
    # Django's own settings have their keys in capitals.
    options = {str(key).lower(): value for key, value in options.items()}
    for key in options.keys() - _TASK_OPTIONS:
        raise ImproperlyConfigured(
            f"HISTOSTORE_TASKS has no key {key!r}; the keys are {', '.join(_TASK_OPTIONS)}"
        )
    attempts, name = Attempts(), function_in(options.get("name"), "HISTOSTORE_TASKS['name']")
    tenant = function_in(options.get("tenant"), "HISTOSTORE_TASKS['tenant']")
    try:
        attempts.set_options(options.get("supervisor"), options.get("ignore"), name, tenant)
    except (TypeError, ValueError) as error:
        raise ImproperlyConfigured(f"HISTOSTORE_TASKS: {error}") from None
    return attempts


def check_names(**_: Any) -> list[Any]:
    """Django's system check for a misspelt setting or a bad value. An error would stop workers."""
    given = [name for name in dir(django_settings) if name.startswith(_PREFIX.rstrip("_"))]
    mistakes = settings.current().mistakes.values()
    return [checks.Warning(mistake, id="histostore.W002") for mistake in mistakes] + [
        checks.Warning(
            f"{name} is not a setting of histostore, and has no effect.",
            hint=f"Did you mean {difflib.get_close_matches(name, _KNOWN, 1, cutoff=0)[0]}?",
            id="histostore.W001",
        )
        for name in given
        if name not in _KNOWN
    ]
