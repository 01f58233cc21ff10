"""The `polu-export` command. Each command parses, calls the library and prints."""
