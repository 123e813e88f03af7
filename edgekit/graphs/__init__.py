"""ONNX graph passes that run on both the workstation and the device."""
