// Turns text into the terms that pages and queries are compared by.
// `Stemmer` and `stopwords` come from Sphinx's language_data.js.
"use strict";

const FILLER = new Set(
  "can will get got use using need want please way vs versus equivalent instead doesn don isn won".split(" "),
);
// What readers say, and what the pages say.
const SYNONYMS = {
  "adapter qlora": "lora peft",
  "allgather": "all-gather",
  "allreduce": "all-reduce",
  "amp autocast": "mixed precision",
  "bfloat16": "bf16",
  "cluster multinode": "several machines nodes",
  "dataloader dataset": "data",
  "dcp": "checkpoint",
  "deadlock freeze stall stuck": "hang",
  "decrease": "fall",
  "distributeddataparallel": "ddp",
  "eval validation": "evaluate",
  "faster performance throughput": "speed slow",
  "float16 half": "fp16",
  "float32": "fp32",
  "fp8": "float8",
  "fsdp": "fsdp2",
  "fullyshardeddataparallel": "fsdp1",
  "hf huggingface": "hugging face transformers",
  "hsdp": "hybrid sharding",
  "inference": "generate",
  "init": "initialise",
  "node": "machine",
  "oom outofmemoryerror": "out of memory",
  "port upgrade": "migrate",
  "ram vram": "memory",
  "restart restore": "resume",
  "sft": "fine-tune",
  "tp": "tensor parallel",
  "wrap": "shard",
};

const WORD = /[\p{L}\p{N}_]+/gu;
const PART_OF_NAME = /[A-Z]+\d*(?![a-z])|[A-Z]?[a-z]+\d*|\d+/g;
const stemmer = new Stemmer();
const knownWords = new Map();

function stem(word) {
  return stemmer.stemWord(word.toLowerCase().replace(/is(e[drs]?|ing|ation)$/, "iz$1"));
}

/** A plain word is its own only part. `no_sync` and `GradScaler` each have two. */
function analyse(word) {
  if (!knownWords.has(word)) {
    const isName = /[^_]_+[^_]|[a-z][A-Z][a-z]|[A-Z]{2}[a-z]{3}/.test(word);
    const parts = (isName ? (word.match(PART_OF_NAME) ?? []) : [word])
      .map((part) => part.toLowerCase())
      .filter((part) => !stopwords.has(part) && !FILLER.has(part) && /..|\d/.test(part));
    knownWords.set(word, { name: isName ? stem(word) : null, parts: parts.map(stem) });
  }
  return knownWords.get(word);
}

function wordsIn(text) {
  const joined = text
    .replace(/\b(fine|pre)[- ](?=tun|train|empt)/gi, "$1")
    // Stop words carry the meaning of these phrases.
    .replace(/\bgo(?:es|ing)? down\b/gi, "fall")
    .replace(/\bout of memory\b/gi, "oom memory");
  return joined.match(WORD) ?? [];
}

/** Calls `visit(term, kind)` for each word, each name and its parts, and each pair. */
function forEachTerm(text, visit) {
  let previous = null;
  for (const word of wordsIn(text)) {
    const { name, parts } = analyse(word);
    if (name) visit(name, "word");
    for (const part of parts) {
      visit(part, name ? "part" : "word");
      if (previous) visit(`${previous} ${part}`, "pair");
      previous = part;
    }
  }
}

const synonymsOf = new Map(
  Object.entries(SYNONYMS).flatMap(([words, meaning]) =>
    words.split(" ").map((word) => [stem(word), meaning]),
  ),
);
