"""ONNX files, for runtimes without PyTorch."""
