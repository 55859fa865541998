"""OpenAI Triton kernels for a decoder's layers, and what launches them."""
