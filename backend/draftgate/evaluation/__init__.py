"""Measures what each verifier costs in security and accuracy, and chooses a setting to serve."""
