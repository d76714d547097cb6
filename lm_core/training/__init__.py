"""The pure training step, and the pieces that `octavo.train` puts around it."""
