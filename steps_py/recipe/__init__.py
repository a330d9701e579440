"""A recipe's definition and options, and running its stages."""
