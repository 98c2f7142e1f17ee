// Steps through the picture that source/concepts/lab/stepper.py draws.
document.addEventListener("DOMContentLoaded", () => {
  for (const stepper of document.querySelectorAll(".stepper")) {
    const slider = stepper.querySelector("input");
    const buttons = stepper.querySelectorAll("button");
    const changing = [...stepper.querySelectorAll("[data-moments]")].map(
      (element) => [element, Object.entries(JSON.parse(element.dataset.moments))],
    );

    const draw = () => {
      const moment = slider.valueAsNumber;
      for (const [element, lists] of changing) {
        for (const [name, values] of lists) {
          if (name === "text") element.textContent = values[moment];
          else element.setAttribute(name, values[moment]);
        }
      }
      slider.setAttribute("aria-valuetext", stepper.querySelector(".story strong").textContent);
      for (const button of buttons) {
        // Not `disabled`, which would take the keyboard's focus away at either end.
        const next = moment + Number(button.dataset.move);
        button.setAttribute("aria-disabled", next < 0 || next > Number(slider.max));
      }
    };

    for (const button of buttons) {
      button.addEventListener("click", () => {
        slider.valueAsNumber += Number(button.dataset.move);
        draw();
      });
    }
    slider.addEventListener("input", draw);
    // The theme turns the page on the arrow keys.
    stepper.addEventListener("keydown", (event) => {
      if (event.key.startsWith("Arrow")) event.stopPropagation();
    });
    stepper.querySelector(".controls").hidden = false;
    draw();
  }
});
