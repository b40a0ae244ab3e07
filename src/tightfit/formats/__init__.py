"""Turns stored tensors into typed weights, with one module for each quantization format."""
