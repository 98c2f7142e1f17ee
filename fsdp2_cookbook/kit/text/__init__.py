"""From text files to batches of tokens, and the loss on them."""
