"""What boxforge/files.py stands on: scratch folders, locks and the commit of several files."""
