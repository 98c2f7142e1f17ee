// Ranks pages by BM25, over each whole page and over its best section.
// Sphinx's own search wants every word to occur and cannot tell a rare word from a
// common one, so it finds nothing for most questions and pasted errors.
"use strict";

const FIELD_WEIGHT = { title: 6, opening: 2, heading: 4, prose: 1, code: 0.3 };
const TERM_WEIGHT = { word: 1, part: 0.4, pair: 0.5 };
const GUESS_WEIGHT = 0.7; // of a synonym, a completion or a corrected spelling
const CONTENTS_PAGE_WEIGHT = 0.7; // it repeats the words of the pages that it lists
const SATURATION = 1.6; // BM25's k1
const LENGTH_PENALTY = 0.6; // BM25's b
const WEAKEST_SHOWN = 0.2; // as a share of the best score
const MOST_SHOWN = 20;

/** Documents, each a list of [field, text], that can be scored against a query. */
class Collection {
  constructor(documents) {
    this.size = documents.length;
    this.counts = new Map(); // by term, then by document
    const lengths = documents.map((fields) =>
      fields.reduce((sum, [field, text]) => sum + text.length * Math.min(1, FIELD_WEIGHT[field]), 0),
    );
    const usual = lengths.reduce((a, b) => a + b) / this.size;
    documents.forEach((fields, index) => {
      const dilution = 1 - LENGTH_PENALTY + (LENGTH_PENALTY * lengths[index]) / usual;
      for (const [field, text] of fields) {
        const isBody = field === "prose" || field === "code";
        const weight = FIELD_WEIGHT[field] / (isBody ? dilution : 1);
        forEachTerm(text, (term) => this.add(term, index, weight));
      }
    });
  }

  add(term, index, weight) {
    let counts = this.counts.get(term);
    if (!counts) this.counts.set(term, (counts = new Map()));
    counts.set(index, (counts.get(index) ?? 0) + weight);
  }

  scores(terms) {
    const scores = new Array(this.size).fill(0);
    for (const [term, weight] of terms) {
      const counts = this.counts.get(term) ?? new Map();
      const rarity = Math.log(1 + (this.size - counts.size + 0.5) / (counts.size + 0.5));
      for (const [index, count] of counts) {
        scores[index] += (weight * rarity * count) / (count + SATURATION);
      }
    }
    return scores;
  }
}

/** Whether one letter added, dropped, changed or swapped turns `a` into `b`. */
function isOneSlipFrom(a, b) {
  let same = 0;
  while (same < a.length && a[same] === b[same]) same++;
  const [x, y] = [a.slice(same), b.slice(same)];
  const swapped = x.slice(1, 2) + x.slice(0, 1) + x.slice(2);
  return x.slice(1) === y || x === y.slice(1) || x.slice(1) === y.slice(1) || swapped === y;
}

/** Terms of the site that an unknown or rare word may be the start of, or else a misspelling of. */
function guessesFor(word, vocabulary) {
  if (word.length < 4 || vocabulary.get(word)?.size > 1) return [];
  const isAlike = (term) => !term.includes(" ") && term.includes("_") === word.includes("_");
  const words = [...vocabulary.keys()].filter((term) => term !== word && isAlike(term));
  const completions = words.filter((term) => term.startsWith(word));
  const isSlip = (term) => word.length > 4 && isOneSlipFrom(word, term);
  const commonestFirst = (a, b) => vocabulary.get(b).size - vocabulary.get(a).size;
  return (completions.length ? completions : words.filter(isSlip)).sort(commonestFirst).slice(0, 2);
}

/** Each term to look for, with its weight. */
function termsOfQuery(query, vocabulary) {
  const terms = new Map();
  const add = (term, weight) => terms.set(term, Math.max(weight, terms.get(term) ?? 0));
  forEachTerm(query, (term, kind) => {
    add(term, TERM_WEIGHT[kind]);
    const weight = TERM_WEIGHT[kind] * GUESS_WEIGHT;
    if (synonymsOf.has(term)) {
      forEachTerm(synonymsOf.get(term), (other, its) => add(other, weight * TERM_WEIGHT[its]));
    } else if (kind === "word") {
      for (const guess of guessesFor(term, vocabulary)) add(guess, weight);
    }
  });
  return terms;
}

function wholeWords(text) {
  const words = new Set();
  forEachTerm(text, (term, kind) => kind === "word" && words.add(term));
  return words;
}

/** Up to 2, for a heading that is the very thing asked for, as an old name's is. */
function headingBonus(page, heading, asked) {
  if (page.address.startsWith("recipes/")) return 1; // its headings are steps, such as "Train"
  const words = [...wholeWords(heading)];
  return words.every((word) => asked.has(word)) ? 1 + words.length / asked.size : 1;
}

function nameOf({ address }) {
  return address.match(/(\w+)(?:\/index)?\.html$/)?.[1] ?? "";
}

/** Up to 2, for the page that is named after what was asked, over those that mention it. */
function nameBonus(page, terms) {
  const words = [...wholeWords(nameOf(page).replaceAll("_", " "))];
  const share = words.filter((word) => terms.has(word)).length / (words.length || 1);
  return 1 + share ** 2;
}

function fieldsOfSection({ heading, prose, code }) {
  return [["heading", heading], ["prose", prose], ["code", code]];
}

function fieldsOfPage(page) {
  const { sections } = page;
  const [top, ...rest] = sections;
  return [
    ["title", top.heading],
    ["heading", nameOf(page)],
    ["opening", top.prose.split("\n")[0]],
    ...rest.map(({ heading }) => ["opening", heading]),
    ...sections.flatMap((section) => fieldsOfSection(section).slice(1)),
  ];
}

/** A function from a query to its terms and its results, best first. */
function searchIn(pages) {
  const places = pages.flatMap((page, index) => page.sections.map((section) => ({ index, section })));
  const byPage = new Collection(pages.map(fieldsOfPage));
  const bySection = new Collection(places.map(({ section }) => fieldsOfSection(section)));

  return (query) => {
    const terms = termsOfQuery(query, byPage.counts);
    const [pageScores, asked] = [byPage.scores(terms), wholeWords(query)];
    const best = new Map();
    bySection.scores(terms).forEach((own, place) => {
      if (!own) return;
      const { index, section } = places[place];
      const page = pages[index];
      const weight = page.address.endsWith("index.html") ? CONTENTS_PAGE_WEIGHT : 1;
      const bonus = headingBonus(page, section.heading, asked) * nameBonus(page, terms);
      const score = (own / 2 + pageScores[index]) * bonus * weight;
      if (score > (best.get(page)?.score ?? 0)) best.set(page, { page, section, score });
    });
    const ranked = [...best.values()].sort((a, b) => b.score - a.score).slice(0, MOST_SHOWN);
    return { terms, results: ranked.filter(({ score }) => score >= WEAKEST_SHOWN * ranked[0].score) };
  };
}
