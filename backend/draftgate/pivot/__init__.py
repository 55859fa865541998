"""Makes PAD's head, which tells a pivot (a token that spoils the answer) from a harmless mismatch."""
