"""``fsdp2-cookbook migrate``: FSDP1 code and Accelerate configs to FSDP2."""
