"""Frames from sources go through a processor, and the results go to sinks. See docs/pipeline.md."""
