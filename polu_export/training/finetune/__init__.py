"""Training that starts from a network which is not a new NIN."""
