"""Common utilities: errors, settings, text files and progress reporting."""
