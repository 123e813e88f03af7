"""Fitting models to footage."""
