"""Ray Tune searches over training and adaptation settings."""
