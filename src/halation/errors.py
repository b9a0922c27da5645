"""The error that a user's mistake raises."""


class HalationError(ValueError):
    """A mistake that the user can mend. The message names the file or key, and the remedy."""
