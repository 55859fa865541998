"""OpenAI Triton kernels for a decoder's layers, and the code that launches them."""
