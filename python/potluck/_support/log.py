"""How Potluck tells the user what it does."""

import logging
import sys
import warnings

# A script under `potluck run` has torch's class, which takes none of Potluck's arguments.
VOUCH = "vouch for that with fingerprint= or `potluck run --fingerprint`"

_MAX_TEXT = 200
_logger = logging.getLogger("potluck")
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)


def say(message: str, level: int = logging.INFO) -> None:
    """Log a line. It reaches standard error even where logging was never set up."""
    if _logger.hasHandlers():
        _logger.log(level, "%s", message)
    elif _logger.isEnabledFor(level) and sys.stderr is not None:
        sys.stderr.write(f"potluck: {message}\n")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line of the user's code that called Potluck."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("potluck."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def count(number: int, noun: str, plural: str = "s") -> str:
    return f"{number} {noun}{'' if number == 1 else plural}"


def printable(text: str) -> str:
    """A text of the user's, made short and safe enough for a message."""
    if len(text) > _MAX_TEXT:
        text = f"{text[: _MAX_TEXT // 2]}...{text[-_MAX_TEXT // 2 :]}"
    return text if text.isprintable() else ascii(text)[1:-1]
