"""Sequence criteria on lattices: MMI, sMBR, MPE and joint training."""
