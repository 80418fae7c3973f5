"""Finds training steps in a job that does not mark them itself: from its optimizers, its framework or its log."""
