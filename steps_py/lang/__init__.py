"""Lexicons, language models and decoding graphs."""
