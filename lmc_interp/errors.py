"""Wording shared by the errors that name a cause and the valid choices."""

from collections.abc import Collection
from difflib import get_close_matches
from numbers import Integral

_MOST_CHOICES_SHOWN = 40


def unknown(kind: str, name: object, choices: Collection[object]) -> ValueError:
    """The error for a name that is not among the choices."""
    names = [str(choice) for choice in choices]
    close = get_close_matches(str(name), names, n=1) if isinstance(name, str) else []
    hint = f" Did you mean {close[0]!r}?" if close else ""
    if len(names) > _MOST_CHOICES_SHOWN:
        names = [*names[:5], "...", f"{names[-1]} ({len(names):,} in all)"]
    return ValueError(f"Unknown {kind} {name!r}.{hint} Choose from: {', '.join(names)}.")


def require_count(name: str, value: object, least: int = 1) -> None:
    """Refuse anything but a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def require_one_each(count: int, what: str, n_queries: int) -> None:
    """Refuse per-query data that does not match the queries in number."""
    if count != n_queries:
        raise ValueError(f"There are {count:,} {what} for {n_queries:,} queries; give one each.")
