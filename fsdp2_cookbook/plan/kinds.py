"""The kinds of memory that a plan tells apart."""

KINDS = {  # the key in the JSON, and the name in the report
    "shards": "weight shards",
    "optimizer": "optimizer state",
    "gathered_weights": "gathered weights",
    "gradients": "gradients",
    "activations": "activations",
    "logits": "logits",
    "buffers": "buffers for collectives",
}
HOST = "host"
