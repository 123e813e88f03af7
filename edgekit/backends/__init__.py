"""Backends run a bundle's graphs on named arrays, and extract the crops that models request."""
