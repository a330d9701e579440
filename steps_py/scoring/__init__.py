"""Word error rates, significance, and the tuning of weights."""
