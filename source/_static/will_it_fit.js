// The calculator on "Will it fit?". PLANS is written by source/_ext/calculator_data.py.
(() => {
  const GIB = 2 ** 30;
  const START = { model: "llama-3.1-8b", gpus: 8, "seq-len": 4096, "micro-batch": 1 };
  const byId = (id) => document.getElementById(id);
  const form = byId("calculator");
  const fields = form.elements;
  const sum = (values) => values.reduce((a, b) => a + b, 0);
  const digits = { minimumFractionDigits: 2, maximumFractionDigits: 2 };
  const gib = (bytes) => `${(bytes / GIB).toLocaleString("en", digits)} GiB`;
  const number = (name) => Number(fields[name].value);

  function element(tag, properties, ...children) {
    const made = Object.assign(document.createElement(tag), properties);
    made.append(...children);
    return made;
  }

  function peakByKind() {
    const switches = ["activation-checkpointing", "lora", "cpu-offload"].map((name) => fields[name].checked);
    const key = [number("gpus"), ...switches, number("micro-batches") > 1].map(Number).join(" ");
    const [rows, eighth] = [number("micro-batch"), number("seq-len") / 8];
    const terms = [1, rows * eighth, eighth, rows];
    return PLANS.moments[PLANS.models[fields.model.value].shape][key]
      .map((moment) => moment.map((kind) => sum(kind.map((factor, i) => factor * terms[i]))))
      .reduce((best, moment) => (sum(moment) > sum(best) ? moment : best));
  }

  function command(capacity) {
    const words = ["fsdp2-cookbook plan", fields.model.value, `--gpus ${number("gpus")}`];
    if (capacity) words.push(`--gpu-memory ${number("gpu-memory")}`);
    words.push(`--seq-len ${number("seq-len")}`, `--micro-batch ${number("micro-batch")}`);
    const batch = number("gpus") * number("micro-batch") * number("micro-batches");
    if (number("micro-batches") > 1) words.push(`--global-batch ${batch}`);
    if (fields["activation-checkpointing"].checked) words.push("--activation-checkpointing full");
    if (fields.lora.checked) words.push(`--lora-rank ${PLANS.loraRank}`);
    if (fields["cpu-offload"].checked) words.push("--cpu-offload");
    return words.join(" ");
  }

  function verdict(peak, needed, capacity) {
    if (!capacity) return ["unknown", "How large is each GPU?", "Give a size from 1 to 100,000 GiB."];
    const need = `Each GPU needs ${gib(needed)} of its ${number("gpu-memory")} GiB`;
    if (needed <= capacity) return ["fits", "It fits.", `${need}.`];
    if (peak <= capacity) return ["tight", "It is tight.", `The tensors fit, but not the allocator's share. ${need}.`];
    return ["over", "It does not fit.", `${need}.`];
  }

  function keepWithinPositions() {
    const lengths = [...fields["seq-len"].options];
    for (const option of lengths) option.disabled = option.value > PLANS.models[fields.model.value].positions;
    if (fields["seq-len"].selectedOptions[0].disabled) lengths.findLast((option) => !option.disabled).selected = true;
  }

  function row(kind, name, bytes, swatch) {
    const mark = element("span", { className: `fit-swatch ${swatch ? `fit-${kind}` : ""}` });
    const line = element("tr", {}, element("th", { scope: "row" }, mark, name), element("td", {}, gib(bytes)));
    Object.assign(line.dataset, { kind, bytes });
    line.classList.toggle("fit-total", !swatch);
    return line;
  }

  function draw() {
    keepWithinPositions();
    const bytes = peakByKind();
    const peak = sum(bytes);
    const allocator = Math.round(peak * PLANS.allocatorShare);
    const capacity = fields["gpu-memory"].validity.valid ? number("gpu-memory") * GIB : 0;
    const percent = (part) => `${(100 * part) / Math.max(peak + allocator, capacity)}%`;
    const kinds = Object.entries(PLANS.kinds).map(([kind, name], i) => [kind, name, bytes[i]]);
    const share = ["allocator", `${Math.round(100 * PLANS.allocatorShare)}% for the allocator`, allocator];

    byId("fit-bar").replaceChildren(
      ...[...kinds, share].map(([kind, name, part]) =>
        element("div", { className: `fit-${kind}`, title: `${name}: ${gib(part)}`, style: `width: ${percent(part)}` }),
      ),
    );
    const line = byId("fit-capacity");
    line.hidden = !capacity;
    line.style.left = percent(capacity);
    line.classList.toggle("fit-near-start", capacity < (peak + allocator) / 2);
    line.firstChild.textContent = `GPU: ${number("gpu-memory")} GiB`;
    byId("fit-table").tBodies[0].replaceChildren(
      ...kinds.map((kind) => row(...kind, true)),
      row("peak", "tensors", peak, false),
      row(...share, true),
      row("needed", "to allow", peak + allocator, false),
    );
    const [state, headline, detail] = verdict(peak, peak + allocator, capacity);
    byId("fit-verdict").dataset.state = state;
    byId("fit-verdict").replaceChildren(element("strong", {}, headline), ` ${detail}`);
    document.querySelector("#fit-command pre").textContent = command(capacity);
  }

  // The address holds the settings, so that a link shows what its sender saw.
  function remember() {
    history.replaceState(null, "", `?${new URLSearchParams(new FormData(form))}${location.hash}`);
  }

  function restore(values) {
    for (const field of fields) {
      if (!values.has(field.name)) continue;
      const value = values.get(field.name);
      if (field.type === "checkbox") field.checked = true;
      else if (!field.options || [...field.options].some((option) => option.value === value)) field.value = value;
    }
  }

  for (const [name, values] of Object.entries({ model: Object.keys(PLANS.models), ...PLANS.choices })) {
    fields[name].append(...values.map((value) => new Option(value, value)));
  }
  byId("fit-lora-rank").textContent = PLANS.loraRank;
  restore(new URLSearchParams(START));
  restore(new URLSearchParams(location.search));
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", () => {
    draw();
    remember();
  });
  draw();
})();
