"""Decoding, alignment and lattice rescoring."""
