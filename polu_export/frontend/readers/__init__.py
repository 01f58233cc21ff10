"""One reader for each kind of source. Each gives a network, and what the file says of itself."""
