"""Starts and stops it all: settings, wiring, forks and the exit, for the instrumentor and for sessions."""
