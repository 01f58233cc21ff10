"""One function for each command, and their reports."""
