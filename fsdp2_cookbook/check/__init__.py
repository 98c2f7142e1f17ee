"""``fsdp2-cookbook check``: watches a user's script on real ranks."""
