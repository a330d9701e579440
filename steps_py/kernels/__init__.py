"""Numeric kernels: 8-bit and bf16 matrix products, and forward-backward."""
