"""What a verifier costs in security and accuracy, and which setting to serve."""
