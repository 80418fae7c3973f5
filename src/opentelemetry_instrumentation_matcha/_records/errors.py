from .reader import RunFileError as RunFileError  # MOVED
