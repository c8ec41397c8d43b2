"""Running ONNX graphs: devices, sessions and batching."""
