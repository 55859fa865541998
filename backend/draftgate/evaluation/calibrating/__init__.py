"""Chooses the fastest setting within the operator's tolerances, and writes it as a policy."""
