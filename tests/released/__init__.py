"""What release 0.1.0 (commit 21353e1) promised: its programs keep working, and its files open whole.

`0.1.0/` was written by that release's own code, through `record.py`. It stands for what users
hold, so it is never edited or recorded again: when a test here fails, the product is what changes.
"""
