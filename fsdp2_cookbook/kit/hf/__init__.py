"""Hugging Face models: source, loading, chat templates, loss, LoRA and export."""
