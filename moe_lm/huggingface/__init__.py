"""Mixtral, Mistral and Llama in Hugging Face's format: the folder, its settings and its weights, in both directions."""
