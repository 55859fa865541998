"""Builds a running engine from the options. This is the only package that knows every component."""
