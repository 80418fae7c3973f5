"""Analyses one run in depth for `matcha report`. `model` builds the result, and `findings` judges it."""
