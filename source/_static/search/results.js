// Fills search.html. Queries and page text are only ever inserted as text.
"use strict";

const LONGEST_EXCERPT = 240;
const HINT = "Ask a question, give an FSDP1 or DDP name, or paste an error.";

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/** The paragraph that has most of the query, from near its first match. */
function excerptOf({ prose, code }, terms) {
  const matches = (word) => {
    const { name, parts } = analyse(word);
    return terms.has(name ?? parts[0]);
  };
  const worth = (text) => new Set(wordsIn(text).filter(matches)).size;
  const fullest = (text) => text.split("\n").reduce((a, b) => (worth(b) > worth(a) ? b : a));
  const text = worth(prose) || !worth(code) ? fullest(prose) : fullest(code);
  const first = [...text.matchAll(WORD)].find(([word]) => matches(word))?.index ?? 0;
  const start = first < LONGEST_EXCERPT / 2 ? 0 : text.lastIndexOf(" ", first - 40) + 1;
  let shown = text.slice(start);
  if (shown.length > LONGEST_EXCERPT) shown = shown.slice(0, LONGEST_EXCERPT).replace(/ \S*$/, " …");
  return `${start ? "… " : ""}${shown}`
    .split(new RegExp(`(${WORD.source})`, "u"))
    .map((piece, index) => (index % 2 && matches(piece) ? element("strong", {}, piece) : piece));
}

function itemFor({ page, section }, terms) {
  const [top] = page.sections;
  const [href, label] =
    section === top
      ? [page.address, top.heading]
      : [`${page.address}#${section.id}`, `${top.heading} › ${section.heading}`];
  const excerpt = element("p", { className: "context" }, ...excerptOf(section, terms));
  return element("li", {}, element("a", { href }, label), excerpt);
}

function showResults() {
  const typed = (new URLSearchParams(location.search).get("q") ?? "").trim();
  const summary = document.querySelector("#search-results .search-summary");
  const box = document.querySelector(".bd-search-container input[name=q]");
  box.value = typed;
  if (!typed) {
    summary.textContent = HINT;
    box.focus();
    return;
  }
  const { terms, results } = searchIn(PAGES)(cleanQuery(typed));
  document.querySelector("ul.search").append(...results.map((one) => itemFor(one, terms)));
  summary.textContent = results.length
    ? `Search finished, found ${results.length} ${results.length > 1 ? "pages" : "page"}, best first.`
    : `Your search did not match any page. ${HINT}`;
}

showResults();
