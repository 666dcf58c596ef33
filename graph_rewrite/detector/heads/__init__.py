"""Reads how head maps code their boxes: from the decode in the file, or from a spec."""
