"""Building engines, validating graphs and engines against their probes, and caching the results."""
