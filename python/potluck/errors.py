"""The exceptions that Potluck raises. A dataset's own exceptions keep their type."""

__all__ = [
    "Cancelled",
    "Internal",
    "InvalidArgument",
    "NotSharingWarning",
    "PotluckError",
    "Unavailable",
]


class PotluckError(RuntimeError):
    """The base of every kind below."""


class InvalidArgument(PotluckError, ValueError):
    """The request is wrong and will stay wrong."""


class Unavailable(PotluckError):
    """Try again later. `Retrier` and `SharedModel` retry this kind and no other."""


class Cancelled(PotluckError):
    """The other side was closed on purpose."""


class Internal(PotluckError):
    """Potluck or the machine failed."""


class NotSharingWarning(UserWarning):
    """A loader has `share=`, and shares nothing. The message says why."""
