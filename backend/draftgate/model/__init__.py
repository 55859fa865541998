"""Llama, Qwen2 and Qwen3: their checkpoints, and a decoder over a paged KV cache."""
