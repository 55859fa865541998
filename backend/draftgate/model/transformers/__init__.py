"""Runs transformers' own model classes over our paged cache and our CPU kernels."""
