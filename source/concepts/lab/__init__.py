"""What the concept pages import: their measurements, and ways to show them."""
