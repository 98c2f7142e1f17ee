"""Recipes as files: finding, copying, launching and recording them."""
