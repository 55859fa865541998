"""Utilities that every other package may use: errors, options, files and progress reports."""
