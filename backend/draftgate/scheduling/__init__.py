"""Plans each step on the host: which requests run, with which cache pages, drafter and k."""
