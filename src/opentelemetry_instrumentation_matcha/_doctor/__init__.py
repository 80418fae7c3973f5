"""The checks of `matcha doctor`."""
