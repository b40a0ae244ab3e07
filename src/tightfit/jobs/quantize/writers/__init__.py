"""The output formats of `quantize`."""
