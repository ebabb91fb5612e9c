"""The commands that start, extend and describe a user's package of ops."""


class UsageError(Exception):
    """The command cannot do what was asked. The message says what to change."""
