"""Samples the job's devices in the background, and settles the energy of windows of time."""
