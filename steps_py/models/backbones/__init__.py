"""The backbone interface, its registry and the built-in backbones."""
