"""Models as people really save them."""
