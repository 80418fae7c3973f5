"""This module defines the error that every reader of this package raises."""


class KernelFileError(Exception):
    """A trace, a report or a binary cannot be read or made. The message names the file, the cause and any remedy."""
