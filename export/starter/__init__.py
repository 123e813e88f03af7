"""Weights that ship in the package, their cards, and the command that makes them."""
