// Users' text enters the page only through textContent.
const all = (selector) => [...document.querySelectorAll(selector)];
const chosen = (name) => document.querySelector(`[name=${name}]:checked`).value;
const colour = (expert) => (expert === null ? "#fff" : COLOURS[expert % COLOURS.length]);
const tip = document.getElementById("tip");
const tokensOf = new Map();
let alone = null;

function add(parent, tag, text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text }));
}

function paint(element, experts) {
  const width = 100 / experts.length;
  const stripes = experts.map((expert, index) => `${colour(expert)} ${index * width}% ${(index + 1) * width}%`);
  element.style.setProperty("--stripes", stripes);
  element.style.setProperty("--tokens", experts.length);
  element.dataset.experts = experts.filter((expert) => expert !== null);
}

function draw() {
  const layer = chosen("layer");
  const ifShown = (expert) => (alone === null || expert === alone ? expert : null);
  for (const [span, tokens] of tokensOf) paint(span, tokens.map((token) => ifShown(token.experts[layer][0])));
  for (const chart of all("[data-kind]")) chart.hidden = chart.dataset.kind !== chosen("kind");
  for (const table of all("[data-layer]")) table.hidden = table.dataset.layer !== layer;
  for (const row of all("[data-expert]")) row.hidden = ifShown(Number(row.dataset.expert)) === null;
  for (const button of all("button.expert")) button.ariaPressed = Number(button.value) === alone;
  document.body.classList.toggle("numbered", document.getElementById("numbers").checked);
}

function showWeights({ target, clientX, clientY }) {
  tip.hidden = !tokensOf.has(target);
  if (tip.hidden) return;
  const layer = chosen("layer");
  tip.replaceChildren();
  for (const { label, experts, weights } of tokensOf.get(target).slice(0, 4)) {
    const column = add(tip, "div");
    add(column, "code", label);
    experts[layer].forEach((expert, choice) => {
      const row = add(column, "p");
      paint(Object.assign(add(row, "span", expert), { className: "expert" }), [expert]);
      add(row, "span", weights[layer][choice].toFixed(2));
    });
    if (TOP_K > experts[layer].length) add(column, "p", `and ${TOP_K - experts[layer].length} more`);
  }
  const below = clientY + 18;
  tip.style.left = `${Math.max(0, Math.min(clientX + 10, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${below + tip.offsetHeight < innerHeight ? below : clientY - 12 - tip.offsetHeight}px`;
}

all(".excerpt").forEach((box, index) => {
  for (const { text, tokens } of EXCERPTS[index]) {
    if (tokens.length) tokensOf.set(add(box, "span", text.replaceAll("\n", "↵\n")), tokens);
    else add(box, "hr");
  }
});
for (const chip of all(".expert")) paint(chip, [Number(chip.textContent)]);
for (const button of all("button.expert")) {
  button.addEventListener("click", () => {
    alone = alone === Number(button.value) ? null : Number(button.value);
    draw();
  });
}
document.addEventListener("change", draw);
document.addEventListener("mouseover", showWeights);
draw();
