"""The exception and the warning for bad input, and the checks that several modules share."""

from collections.abc import Collection
from difflib import get_close_matches


class InputError(ValueError):
    """An image, model, recipe or option is invalid. The message names the cause."""


class RegistrationWarning(UserWarning):
    """A target matches its guide nowhere, so the two were assumed to be registered."""


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    """Check that a value is one of several.

    Args:
        name: The parameter's name in the error message.
        value: The value to check.
        choices: The valid values.

    Raises:
        InputError: `value` is not in `choices`. The message suggests the closest choice.
    """
    if value in choices:
        return
    choice_names = [str(choice) for choice in choices]
    matches = get_close_matches(str(value), choice_names, n=1)
    hint = f"did you mean {matches[0]!r}?" if matches else f"choose from {', '.join(choice_names)}"
    raise InputError(f"unknown {name} {value!r}; {hint}")


def check_range(name: str, value: float, low: float, high: float = float("inf")) -> None:
    """Check that a number is in a closed interval.

    Args:
        name: The parameter's name in the error message.
        value: The value to check.
        low: The minimum.
        high: The maximum.

    Raises:
        InputError: `value` is outside the interval, or NaN.
    """
    if not low <= value <= high:
        expected = f"at least {low}" if high == float("inf") else f"from {low} to {high}"
        raise InputError(f"{name} is {value}, but must be {expected}")
