"""Comparisons with PyTorch, transformers and ONNX: `make test-peers`."""
