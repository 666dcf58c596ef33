"""A converted model and its folder, as they are stored."""
