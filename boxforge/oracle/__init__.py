"""Plain float64 NumPy references. They share no code and no method with the kernels."""
