"""Errors that the command line shows as one plain line."""


class InputError(ValueError):
    """Something that the user gave cannot be used; the message says what, and why."""
