"""The commands that make a converted model and its folder."""
