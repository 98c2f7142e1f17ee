"""Tokenises the megabytes of JSON Lines that the second argument names."""

import json
import resource
import sys
import tempfile
import time
from pathlib import Path

import transformers
from tokenizers import ByteLevelBPETokenizer

from fsdp2_cookbook.kit.hf.tokenizer import tokenizer_codec
from fsdp2_cookbook.kit.text.documents import Reading
from fsdp2_cookbook.kit.text.embedded import embedded_text
from fsdp2_cookbook.kit.text.token_cache import cached_tokens

paragraphs = embedded_text().split("\n\n")
trained = ByteLevelBPETokenizer()
trained.train_from_iterator(
    paragraphs, 8000, special_tokens=["<end>"], show_progress=False
)
tokenizer = transformers.PreTrainedTokenizerFast(
    tokenizer_object=trained, eos_token="<end>"
)
codec = tokenizer_codec(tokenizer, "BPE")

with tempfile.TemporaryDirectory() as scratch:
    path = Path(scratch, "data.jsonl")
    lines = "".join(json.dumps({"text": text}) + "\n" for text in paragraphs)
    with path.open("w") as file:
        while file.tell() < int(sys.argv[2]) * 1e6:
            file.write(lines)
    started = time.perf_counter()
    cached_tokens([path], codec, Reading(seq_len=1024), Path(scratch, "tokens"))
    seconds = time.perf_counter() - started
unit = 1 if sys.platform == "darwin" else 1024
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
Path(sys.argv[1]).write_text(json.dumps({"seconds": seconds, "peak_bytes": peak}))
