"""A hook for the methods that Celery has no signal for."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from histostore.integrations.common import guarded


def call_before(owner: type, name: str, hook: Callable[..., None], undo: ExitStack) -> None:
    """Give the hook the arguments of each call of a method, until `undo` is closed."""
    hook = guarded(hook)

    def call(method: Any, /, *args: Any, **kwargs: Any) -> Any:
        hook(*args, **kwargs)
        return method(*args, **kwargs)

    call_around(owner, name, call, undo)


def call_around(owner: type, name: str, hook: Callable[..., Any], undo: ExitStack) -> None:
    """Call the hook in place of a method, with that method as its first argument."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        return hook(method, *args, **kwargs)

    setattr(owner, name, call)
    undo.callback(setattr, owner, name, method)


def connect(signal: Any, receiver: Callable[..., None], undo: ExitStack) -> None:
    signal.connect(receiver, weak=False)
    undo.callback(signal.disconnect, receiver)
