"""Data sets, metrics and timing."""
