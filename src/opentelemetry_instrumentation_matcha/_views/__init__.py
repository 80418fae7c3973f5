"""How a result is shown: as text, JSON or HTML."""
