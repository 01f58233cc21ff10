"""PoLU-NIN and its baselines."""
