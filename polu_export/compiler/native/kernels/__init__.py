"""What the cores share: a kernel's arguments, its tail, sums in registers, and compiling."""
