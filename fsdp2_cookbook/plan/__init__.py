"""The ``plan`` command: what a run of finetune will need, found without a GPU."""
