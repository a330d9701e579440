"""Data directories: import, split and features."""
