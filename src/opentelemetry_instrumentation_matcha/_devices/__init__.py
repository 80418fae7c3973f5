"""Reads the hardware: a module for each vendor, behind the Protocols of `base` and listed in `backends`."""
