"""Training PoLU-NIN and its baselines."""
