"""The flags of the pipelines that start from a Hugging Face model."""

from ..errors import UserError
from ..flags import Flags, SettingsParser, fraction, positive_number, whole_number
from ..text.flags import text_parser
from .chat_flags import add_chat_flags

ATTENTION = ["sdpa", "eager", "flex_attention"]
ATTENTION += [f"flash_attention_{version}" for version in (2, 3, 4)]
MODEL_FLAGS: Flags = {
    "model": (str, "HuggingFaceTB/SmolLM2-135M", "hub name or folder"),
    "attention": (ATTENTION, None, "(default: sdpa, if the model has it)"),
    "export-dtype": (["fp32", "bf16", "fp16"], None, "(default: the source's)"),
    "trust-remote-code": (bool, False, "run the model's own code"),
    "packing": (bool, True, "pack each step's records, with no padding (default: on)"),
}
LORA_FLAGS: Flags = {
    "lora-rank": (whole_number(0), 0, "train adapters of this rank; 0 trains all"),
    "lora-alpha": (positive_number, None, "scales by alpha / rank (default: 2 x rank)"),
    "lora-dropout": (fraction, 0.0, "on each adapter's input"),
}


def finetune_parser(description: str, **defaults: object) -> SettingsParser:
    parser = text_parser(description, **defaults)
    parser.add_flags("model", MODEL_FLAGS)
    add_chat_flags(parser)
    parser.add_flags("LoRA", LORA_FLAGS).add_argument(
        "--lora-targets",
        nargs="+",
        default=[],
        metavar="NAME",
        help="names such as q_proj, a regular expression, or all-linear "
        "(default: every linear layer in the blocks)",
    )
    return parser


def check_attention(attention: str | None, precision: str, device_type: str) -> None:
    """transformers would only fail in the first forward, or the first backward."""
    if attention not in (None, "sdpa", "eager") and device_type == "cpu":
        raise UserError(f"--attention {attention} trains only on GPUs. Use sdpa.")
    if str(attention).startswith("flash") and precision == "fp32":
        raise UserError(f"--attention {attention} needs --precision bf16 or fp16")
