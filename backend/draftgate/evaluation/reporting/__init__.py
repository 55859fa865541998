"""Turns stored answers into figures, plots and a report."""
