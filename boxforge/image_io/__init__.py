"""Opens image files as pixels."""
