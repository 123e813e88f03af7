"""The TensorRT backend, for TensorRT 10.3 and later and for TensorRT for RTX."""
