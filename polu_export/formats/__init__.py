"""torch's file formats: read without running code from them, written without the user's paths."""
