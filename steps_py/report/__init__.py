"""Word error rates, significance and tables."""
