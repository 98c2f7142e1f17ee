"""The FSDP2 Cookbook. Its public interface is the ``fsdp2-cookbook`` command."""
