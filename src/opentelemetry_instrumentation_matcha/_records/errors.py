"""The one error that reading raises."""


class RunFileError(Exception):
    """Its message names the file and, where there is one, the line."""
