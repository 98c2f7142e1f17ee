"""Reads the split of a dataset off the names of its files and folders."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from .records import RECORD_SUFFIXES, format_of

SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["validation", "valid", "val", "dev"], "validation"),
    **dict.fromkeys(["eval", "evaluation"], "eval"),
    **dict.fromkeys(["test", "testing"], "test"),
}
EVERYDAY_WORDS = ("training", "evaluation", "testing")
# Shard numbers, sizes, hashes, versions and extensions say nothing of the content.
FILLER = re.compile(
    r".*\d.*|of|part|shard|chunk|split|set|data|dataset|raw|snappy"
    r"|jsonl?|ndjson|[ct]sv|parquet|arrow|feather|te?xt|gz|gzip|zstd?|xz|"
)


def words_of(name: str) -> list[str]:
    """``["wiki", "train"]`` for ``wikiTrain2017-00001-of-00002.jsonl.gz``."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()
    name = re.sub(r"(train|val|valid|dev|eval|test)(?=\d|set|data)", r"\1_", name)
    return [word for word in re.split(r"[\W_]+", name) if not FILLER.fullmatch(word)]


def mentions(parts: tuple[str, ...]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Each split's word in a path, with the rest of its name and ``*`` in its place."""
    for words in map(words_of, parts):
        for at, word in enumerate(words):
            if word in SPLIT_OF_WORD:
                yield word, (*words[:at], "*", *words[at + 1 :])


def group_by_split(files: list[Path]) -> dict[str, list[Path]]:
    """Files of no split are under ``""``. Folders that hold them all do not count."""
    folders = [file.absolute().parent for file in files]
    shared = len(Path(os.path.commonpath(folders or [Path("/")])).parts)
    found = {
        file: list(mentions(file.absolute().parts[shared:]))
        for file in files
        if format_of(file) in (*RECORD_SUFFIXES, ".txt", ".text")  # not code or docs
    }
    for file in files:
        if file not in found:
            inside = mentions(file.absolute().parts[shared:-1])
            found[file] = [mention for mention in inside if mention[1] == ("*",)]
    # `a_train.txt` is a split if there is an `a_test.txt`, and `night_train.txt` not.
    twins = defaultdict(set)
    for word, pattern in (mention for some in found.values() for mention in some):
        if pattern == ("*",) or word not in EVERYDAY_WORDS:
            twins[pattern].add(SPLIT_OF_WORD[word])

    def split_of(file: Path) -> str:
        is_table = format_of(file) in RECORD_SUFFIXES
        # The plainest name decides, and among equals the outermost.
        for word, pattern in sorted(found[file], key=lambda one: len(one[1]) > 1):
            is_usual = pattern[-1] == "*" or (
                pattern[0] == "*" and word not in EVERYDAY_WORDS and has_train
            )
            if pattern == ("*",) or len(twins[pattern]) > 1 or (is_table and is_usual):
                return SPLIT_OF_WORD[word]
        return ""

    has_train = any("train" in splits for splits in twins.values())
    groups = defaultdict(list)
    for file in files:
        groups[split_of(file)].append(file)
    is_prose = any(format_of(file) in (".md", ".rst") for file in groups.get("", []))
    if groups.keys() <= {"train", ""} or (is_prose and "train" not in groups):
        return {"": files}
    return dict(groups)
