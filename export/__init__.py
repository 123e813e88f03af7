"""Conversion of PyTorch checkpoints and ONNX files to bundles. No other part of edgekit needs torch."""
