"""From options to a running engine: the one place that names every part."""
