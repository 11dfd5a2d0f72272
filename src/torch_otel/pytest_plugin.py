"""The fixture that pytest finds through our entry point."""

from .testing import torch_otel_spans

__all__ = ["torch_otel_spans"]
