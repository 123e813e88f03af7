"""Latency, memory and power measurements, and their report."""
