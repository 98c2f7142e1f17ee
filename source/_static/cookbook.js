// Folds long output. Without JavaScript it is all shown.
"use strict";

const MOST_LINES_UNFOLDED = 24;

function fold(output, lines) {
  const button = Object.assign(document.createElement("button"), { type: "button", className: "fold" });
  const show = (isOpen) => {
    output.classList.toggle("folded", !isOpen);
    button.setAttribute("aria-expanded", isOpen);
    button.textContent = isOpen ? "Show fewer lines" : `Show all ${lines} lines`;
  };
  button.addEventListener("click", () => {
    show(output.classList.contains("folded"));
    button.scrollIntoView({ block: "nearest" });
  });
  show(false);
  output.parentElement.after(button);
}

document.addEventListener("DOMContentLoaded", () => {
  for (const output of document.querySelectorAll(".recorded:not(.planned) pre, .cell_output pre")) {
    const lines = output.textContent.trimEnd().split("\n").length;
    if (lines > MOST_LINES_UNFOLDED) fold(output, lines);
  }
});
