"""Hugging Face models and example inputs for them."""
