"""What runs inside each rank, beside the user's script. It issues no collectives."""
