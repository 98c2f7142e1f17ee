"""Scaffolding for the recipes. It is code to copy: its names may change any time."""
