"""What `matcha run` and `matcha wrap` share: a command's process, owned and measured without its noticing."""

from .flags import add_arguments
from .session import measure

__all__ = ["add_arguments", "measure"]
