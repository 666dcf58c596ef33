"""What a run tells beyond its verdict: the likely mistake, the drift and the worst images."""
