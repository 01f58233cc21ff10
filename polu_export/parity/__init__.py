"""Proof that a file computes what its reference does."""
