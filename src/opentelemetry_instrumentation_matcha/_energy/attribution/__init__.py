"""Shares a device's energy out more finely than its sensor can, by learning the power of each span name.

A reading is the mean power over a window whose width and delay are unknown: the sensor's lens. Spans of one name
repeat, and each reading sees another mix of them, so a regression recovers the power of each name and the lens too:

    reading = level(t) * sum(share of the lens * watts of the name) + noise

The level wanders, and carries whatever the names do not explain.
"""

from .doubt import Doubt
from .learner import Lessons
from .redrawing import Attribution, Redrawn

__all__ = ["Attribution", "Doubt", "Lessons", "Redrawn"]
