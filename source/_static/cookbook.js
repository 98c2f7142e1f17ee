// Folds long output, and names controls. Without JavaScript all output is shown.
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

/** The theme leaves its toggles nameless. */
function nameControls() {
  for (const toggle of document.querySelectorAll("summary:has(> .toctree-toggle)")) {
    toggle.setAttribute("aria-label", `Pages under ${toggle.closest("li").querySelector("a").textContent}`);
  }
}

document.addEventListener("DOMContentLoaded", () => {
  nameControls();
  for (const output of document.querySelectorAll(".highlight-none pre:not(.planned *)")) {
    const lines = output.textContent.trimEnd().split("\n").length;
    if (lines > MOST_LINES_UNFOLDED) fold(output, lines);
  }
});
