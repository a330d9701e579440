"""Parses command lines, and calls the entry functions."""
