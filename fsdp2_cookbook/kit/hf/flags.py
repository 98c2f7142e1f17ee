"""The flags of the pipelines that start from a Hugging Face model."""

from ..flags import Flags, SettingsParser, whole_number
from ..text.flags import text_parser

MODEL_FLAGS: Flags = {
    "model": (str, "HuggingFaceTB/SmolLM2-135M", "hub name or folder"),
    "export-dtype": (["fp32", "bf16", "fp16"], None, "(default: the source's)"),
    "trust-remote-code": (bool, False, "run the model's own code"),
    "packing": (bool, True, "pack each step's records, with no padding (default: on)"),
}
LORA_FLAGS: Flags = {
    "lora-rank": (whole_number(0), 0, "train adapters of this rank; 0 trains all"),
}


def finetune_parser(description: str, **defaults: object) -> SettingsParser:
    parser = text_parser(description, **defaults)
    parser.add_flags("model", MODEL_FLAGS)
    parser.add_flags("LoRA", LORA_FLAGS)
    return parser
