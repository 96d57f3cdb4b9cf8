"""The exceptions that reptile raises on purpose, and helpers for their messages."""

import re
from collections.abc import Sequence
from numbers import Integral

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")


class UserError(ValueError):
    """Invalid input or settings. The message names the cause and the fix."""


class RunError(RuntimeError):
    """A valid run that cannot continue."""


def format_list(items: Sequence[object], max_items: int = 3) -> str:
    """Join the first `max_items` items and count the rest, so that a message fits one line."""
    shown = ", ".join(map(str, items[:max_items]))
    hidden_count = len(items) - max_items
    return f"{shown} and {hidden_count:,} more" if hidden_count > 0 else shown


def escape_control_characters(text: str) -> str:
    """Escape control characters and undecodable bytes, so that `text` cannot drive a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: ascii(match[0])[1:-1], text)


def validate_integer(name: str, value: object, *, minimum: int) -> None:
    """Check that a parameter is an integer in range.

    Args:
        name: Name of the parameter, for the message.
        value: Value to check.
        minimum: Smallest valid value.

    Raises:
        UserError: If `value` is not an integer, or is less than `minimum`.
    """
    if not isinstance(value, Integral) or int(value) < minimum:
        raise UserError(f"{name} must be an integer of at least {minimum}; got {value!r}.")
