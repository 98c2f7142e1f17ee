"""The flags that decide how records and chats become tokens."""

from ..flags import Flags, SettingsParser, whole_number

CHAT_FLAGS: Flags = {
    "preview": (whole_number(1), None, "print this many records as trained, and stop"),
    "chat-template": (
        str,
        None,
        "chatml, llama3, alpaca, a .jinja or .json file, or a model's folder or hub "
        "name (default: the model's own)",
    ),
    "record-form": (
        ["messages", "prompt-completion", "text", "sharegpt", "alpaca", "input-ids"],
        None,
        "how to read a record that fits several forms (default: the first that fits)",
    ),
    "special-tokens": (
        ["text", "parse"],
        "text",
        "read a special token's name in the data as text, or as that token",
    ),
}


def add_chat_flags(parser: SettingsParser) -> None:
    parser.add_flags("chats and records", CHAT_FLAGS).add_argument(
        "--add-tokens",
        nargs="+",
        default=[],
        metavar="TOKEN",
        help="special tokens to add to the vocabulary (see --special-tokens)",
    )
