"""What every other package may use: errors, options, files, progress."""
