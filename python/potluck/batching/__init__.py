"""Dynamic batching: a model that processes share, and the two parts that it is built on."""

from potluck.batching._retrier import Retrier
from potluck.batching._scheduler import BatchScheduler
from potluck.batching._shared_model import SharedModel

__all__ = ["BatchScheduler", "Retrier", "SharedModel"]
