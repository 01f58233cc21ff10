"""The cores: each is one class with its algorithm, its schedule and its reach."""
