"""Analyses one run in depth for `matcha report`. Start at `model`, which builds the result from the other modules."""
