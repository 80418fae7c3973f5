"""Replays run files to an OTLP endpoint."""
