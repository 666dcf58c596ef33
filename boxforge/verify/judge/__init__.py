"""The checks. Each compares a side with the reference, or with what its outputs promise."""
