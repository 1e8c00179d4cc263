"""The errors with which the service rejects a request."""

from motionboard.evaluator.errors import InvalidInput as InvalidInput
from motionboard.evaluator.errors import MotionboardError


class Unauthenticated(MotionboardError):
    """The request requires an account and has no valid credentials."""


class Forbidden(MotionboardError):
    """The account lacks permission for the action."""


class Conflict(MotionboardError):
    """The resource's current state does not allow the action."""


class TooLarge(MotionboardError):
    """An upload exceeds a size or file count limit."""


class InsufficientStorage(MotionboardError):
    """The disk has too little free space."""


class QuotaExceeded(MotionboardError):
    """The account has reached a quota or rate limit."""
