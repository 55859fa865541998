"""Speculative decoding for Triton Inference Server that keeps the target model's safety.

The names in `__all__` are public, and every module is internal. Importing this loads no torch.
"""

from draftgate.api import Answer, Client, LocalEngine
from draftgate.base.errors import DraftgateError

__all__ = ["Answer", "Client", "DraftgateError", "LocalEngine"]
