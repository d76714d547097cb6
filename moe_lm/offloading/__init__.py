"""Decoding with only a few experts of each layer in memory (Eliseev and Mazur, 2023)."""
