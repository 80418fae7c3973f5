from .reader import find_files as find_files  # MOVED
