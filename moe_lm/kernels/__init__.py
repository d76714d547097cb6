"""How attention and the experts are computed on each platform."""
