"""Multiple choice and minimal pairs: reading task files, and scoring a model on them."""
