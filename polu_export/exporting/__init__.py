"""From a source to a verified package."""
