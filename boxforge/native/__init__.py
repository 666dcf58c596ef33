"""The compiled libraries: finding, building and calling them."""
