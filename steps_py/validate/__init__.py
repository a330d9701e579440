"""Finds all problems of a data, lang or alignment directory, and repairs the unambiguous ones."""
