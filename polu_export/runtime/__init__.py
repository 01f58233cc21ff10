"""Running the files of a package. Only `torch_files` imports torch."""
