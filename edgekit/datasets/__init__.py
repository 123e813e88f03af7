"""Readers of label files, detection files and benchmark directory layouts."""
