"""What must hold for any model, tested at a tiny size on random tokens. Each check says what is broken, or None."""
