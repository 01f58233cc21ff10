"""Code for each kernel, from Halide. `algorithms` say what is computed, and `schedules` how."""
