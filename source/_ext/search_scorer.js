// Sphinx's usual weights, but a matching section comes before the page that holds it.
var Scorer = {
  score: ([, , anchor, , score]) => score + (anchor ? 0.5 : 0),
  objNameMatch: 11,
  objPartialMatch: 6,
  objPrio: { 0: 15, 1: 5, 2: -5 },
  objPrioDefault: 0,
  title: 15,
  partialTitle: 7,
  term: 5,
  partialTerm: 2,
};
