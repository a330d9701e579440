"""The exact linear-chain CRF (LF-MMI), whose partition function sums over all sequences."""
