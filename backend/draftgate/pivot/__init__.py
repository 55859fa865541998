"""PAD: the head that tells a pivot from a harmless mismatch."""
