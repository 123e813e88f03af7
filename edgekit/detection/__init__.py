"""Object detectors: their output layouts, decoding, and the default model."""
