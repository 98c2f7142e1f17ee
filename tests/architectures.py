"""Tiny random checkpoints of real architectures."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCABULARY = 259  # a byte each and three more; no rank count up to 6 divides it
EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True}
ARCHITECTURES = {
    "llama": {},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},  # tied, no prefix
    "gpt_neox": {},
    "opt": {"ffn_dim": 40, "word_embed_proj_dim": 32, "dropout": 0},
    "qwen2": {"tie_word_embeddings": True},
    "phi3": {},
    "cohere": {"logit_scale": 0.3},
    "granite": {"logits_scaling": 4.0, "residual_multiplier": 0.5},
    "gemma2": {"final_logit_softcapping": 0.5, "head_dim": 8},
    "mixtral": {"num_local_experts": 2, **EXPERTS},  # its keys are converted
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 12, **EXPERTS},
}
# End of the list


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|endoftext|>"
    )


def save_tiny(kind, folder, dtype=torch.float32, max_shard_size="1GB", **changes):
    shape = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 40,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 64,
        "bos_token_id": 256,
        "eos_token_id": 256,
        "pad_token_id": None,
    }
    config = transformers.AutoConfig.for_model(
        kind, **shape | ARCHITECTURES[kind] | changes
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # so that a norm left at its first value would show
        for weight in model.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    # The real GPT-2 checkpoint is of the base model, so its keys lack the prefix.
    saved = model.transformer if kind == "gpt2" else model
    saved.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    byte_tokenizer().save_pretrained(folder)
    return folder
