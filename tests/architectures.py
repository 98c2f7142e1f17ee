"""Tiny random checkpoints of real architectures."""

import copy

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

SHAPE = {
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
VIT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VIT |= {"num_attention_heads": 2, "image_size": 16, "patch_size": 8}
QWEN_VIT = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
QWEN_VIT |= {"out_hidden_size": 32, "num_position_embeddings": 4}
ROPE_3D = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
HYBRID = {"layer_types": ["linear_attention", "full_attention"], "head_dim": 8}
HYBRID |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
HYBRID |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
HYBRID |= {"rope_parameters": ROPE_3D | {"partial_rotary_factor": 1.0}}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
LLAMA_4 = {"head_dim": 8, "num_local_experts": 2, "intermediate_size_mlp": 40}
PROJECTOR = {"projector_input_dim": 16, "projector_output_dim": 16}
GEMMA_4 = {"head_dim": 8, "global_head_dim": 8, "hidden_size_per_layer_input": 4}
GEMMA_4 |= {"vocab_size_per_layer_input": VOCABULARY}
# Each one's changes to the text config, and its vision config.
MULTIMODAL = {
    "gemma3": ({"head_dim": 8}, VIT),
    "gemma4": (GEMMA_4, VIT | {"num_key_value_heads": 2, "head_dim": 8}),
    "llama4": (LLAMA_4, VIT | PROJECTOR | {"vision_output_dim": 16}),
    "llava": ({"model_type": "llama"}, VIT | {"model_type": "clip_vision_model"}),
    "mistral3": ({"model_type": "mistral", "head_dim": 8}, VIT | {"head_dim": 8}),
    "mllama": (
        {"cross_attention_layers": [1], "num_hidden_layers": 3},
        VIT | {"attention_heads": 2, "num_global_layers": 1, "vision_output_dim": 32},
    ),
    "qwen2_5_vl": ({"rope_parameters": ROPE_3D}, QWEN_VIT),
    "qwen3_vl_moe": (
        {"rope_parameters": ROPE_3D, "head_dim": 8} | QWEN_EXPERTS,
        QWEN_VIT,
    ),
    "qwen3_5": (HYBRID, QWEN_VIT),
    "qwen3_5_moe": (HYBRID | QWEN_EXPERTS, QWEN_VIT),
}


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|endoftext|>"
    )


def save_tiny(kind, folder, dtype=torch.float32, max_shard_size="1GB", **changes):
    config = transformers.AutoConfig.for_model(
        kind, **SHAPE | ARCHITECTURES.get(kind, {}) | changes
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


def save_multimodal(kind, folder, dtype=torch.float32):
    text, vision = copy.deepcopy(MULTIMODAL[kind])
    config = transformers.AutoConfig.for_model(
        kind, text_config=SHAPE | text, vision_config=vision
    )
    config.get_text_config().pad_token_id = 0
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(0.1 * torch.randn_like(weight))
    model.to(dtype).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"do_resize": true}')
    return folder
