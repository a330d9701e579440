"""Corpus preparation: downloads, manifests, synthesis, splitting and the leak check."""
