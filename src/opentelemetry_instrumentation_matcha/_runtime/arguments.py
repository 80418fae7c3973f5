from .launcher import with_command_apart as with_command_apart  # MOVED
