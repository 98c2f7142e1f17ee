// Reduces what a reader typed or pasted to the part that is worth searching for.
"use strict";

const LONGEST_QUERY = 600; // characters; web servers refuse much longer addresses
const LONGEST_PASTE = 200000;

// A search box turns line ends into spaces, so nothing here may rely on them.
const RANK_PREFIX = /\[(?:rank|default) ?\d+\]:?/gi;
const ERROR_START = /\b(?!ChildFailed)(?:[A-Z]\w{0,40})?(?:Error|Exception): /g;
const ERROR_END =
  /Traceback \(|File "|During handling|The above exception|Exception raised from|\b[EWI]\d{4} \d\d:|={10}/;
const PARTICULARS = [
  /File "[^"]{0,300}", line \d+(?:, in \S+)?/g,
  /\b[EWI]\d{4} [\d:.]+(?: \d+)? \S{1,200}:\d+\]/g, // a log line's date and place
  /\b(?:aten|c10d|_c10d_functional|prims)(?:\.|::)[\w.]+/g, // the operator that came first
  /\b\w{1,60}(?:\.\w{1,60}){0,12}\.(?:weight|bias)\b/g, // the reader's own parameter
  /\b(?:Runtime|Value|Assertion|Type)Error:/g,
  /\b0x[\da-f]+\b|\b\d+\.\d+\b|\b\d{3,}\b/gi,
];

/** The distinct error messages in a log, or all of it if it has none. */
function messagesIn(text) {
  const starts = [...text.matchAll(ERROR_START)].map((match) => match.index);
  if (!starts.length || text.length < LONGEST_QUERY / 2) return [text];
  return starts.map((start, i) =>
    text.slice(start, starts[i + 1]).slice(0, LONGEST_QUERY / 2).split(ERROR_END)[0],
  );
}

function cleanQuery(raw) {
  const text = raw.slice(0, LONGEST_PASTE).replace(RANK_PREFIX, " ");
  const messages = messagesIn(text).map((message) =>
    PARTICULARS.reduce((rest, pattern) => rest.replace(pattern, " "), message)
      .replace(/\s+/g, " ")
      .trim(),
  );
  // A query such as "aten.mm" or "2.13" is all particulars.
  return ([...new Set(messages)].join(" ").trim() || text.trim()).slice(0, LONGEST_QUERY);
}

document.addEventListener("submit", ({ target }) => {
  const box = target.matches("form.bd-search") && target.elements.q;
  if (box && box.value.length > LONGEST_QUERY) box.value = cleanQuery(box.value);
});
