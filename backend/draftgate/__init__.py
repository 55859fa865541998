"""Speculative decoding for Triton Inference Server that keeps the target model's safety.

The public interface is the commands, the Triton models and the file formats in docs/. The Python
modules are internal. Importing this one loads neither torch nor Triton.
"""
