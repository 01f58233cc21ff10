"""Running the files of a package. Only the back ends for torch's files import torch."""
