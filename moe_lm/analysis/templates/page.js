// Users' text enters the page only through textContent. All state is in the controls, and draw() shows it.
const all = (selector, parent = document) => [...parent.querySelectorAll(selector)];
const chosen = (name) => document.querySelector(`select[name=${name}], [name=${name}]:checked`).value;
const colour = (expert) => (expert === null ? "#fff" : COLOURS[expert % COLOURS.length]);
const ITEMS = ".token, .column";
const tip = document.getElementById("tip");
const tokensOf = new Map();
const lastVisited = new Map();
let cursor = null; // The token or column that the tooltip is about.

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function paint(element, experts) {
  const width = 100 / experts.length;
  const stripes = experts.map((expert, index) => `${colour(expert)} ${index * width}% ${(index + 1) * width}%`);
  element.dataset.experts = experts.filter((expert) => expert !== null);
  element.style.cssText = `--stripes:${stripes};--tokens:${experts.length};--numbers:"${element.dataset.experts}"`;
}

function draw() {
  const [layer, alone] = [chosen("layer"), chosen("expert")];
  const index = LAYERS.indexOf(layer);
  const ifShown = (expert) => (alone === "all" || expert === Number(alone) ? expert : null);
  for (const [span, tokens] of tokensOf) paint(span, tokens.map((token) => ifShown(token.experts[index][0])));
  for (const caption of all("#excerpts small")) caption.textContent = `in layer ${layer}`;
  for (const chart of all("[data-kind]")) chart.hidden = chart.dataset.kind !== chosen("kind");
  for (const table of all("[data-layer]")) table.hidden = table.dataset.layer !== layer;
  for (const row of all(`[data-layer="${layer}"] tr`)) {
    row.hidden = ifShown(Number(row.dataset.expert)) === null;
    paint(row.querySelector(".expert"), [Number(row.dataset.expert)]);
  }
  document.body.classList.toggle("numbered", document.getElementById("numbers").checked);
  point(cursor);
}

function describeToken(span) {
  const index = LAYERS.indexOf(chosen("layer"));
  add(tip, "b", `Layer ${LAYERS[index]}`);
  for (const { label, experts, weights } of tokensOf.get(span).slice(0, 4)) {
    const column = add(tip, "div");
    add(column, "code", label);
    experts[index].forEach((expert, choice) => {
      const row = add(column, "p");
      paint(add(row, "span", expert, "expert"), [expert]);
      add(row, "span", weights[index][choice].toFixed(2));
    });
    if (TOP_K > experts[index].length) add(column, "p", `and ${TOP_K - experts[index].length} more`);
  }
}

function describeColumn(column) {
  const layer = column.closest("figure").querySelector("figcaption").textContent;
  add(tip, "b", `${layer}, expert ${column.querySelector("span").textContent}`);
  const rows = add(tip, "div");
  column.dataset.shares.split(" ").forEach((share, domain) => {
    const row = add(rows, "p");
    add(row, "bdi", DOMAINS[domain]);
    add(row, "span", share);
  });
}

function point(item) {
  cursor?.classList.remove("cursor");
  cursor = item?.offsetParent ? item : null;
  tip.replaceChildren();
  if (cursor) {
    cursor.classList.add("cursor");
    (tokensOf.has(cursor) ? describeToken : describeColumn)(cursor);
  }
  placeTip();
}

function placeTip() {
  const box = cursor?.getBoundingClientRect();
  tip.hidden = !box || box.bottom < 0 || box.top > innerHeight;
  if (tip.hidden) return;
  tip.style.left = 0; // Near the right edge it would measure narrower than it is.
  const [width, height, below] = [tip.offsetWidth, tip.offsetHeight, box.bottom + 18];
  tip.style.left = `${Math.max(0, Math.min(box.left, document.documentElement.clientWidth - width - 4))}px`;
  tip.style.top = `${below + height < innerHeight ? below : Math.max(0, box.top - 16 - height)}px`;
}

function visit(box, item) {
  lastVisited.set(box, item);
  item.scrollIntoView({ block: "nearest" });
  point(item);
}

// The item that is nearest to this one on the line above (-1) or below (1).
function onNextLine(items, item, direction) {
  const from = item.getClientRects()[0];
  const distances = items.map((other) => {
    const { top, left } = other.getClientRects()[0];
    const down = Math.round((direction * (top - from.top)) / 8);
    return down > 0 ? 1e4 * down + Math.abs(left - from.left) : Infinity;
  });
  const least = distances.reduce((a, b) => Math.min(a, b));
  return least < Infinity ? items[distances.indexOf(least)] : item;
}

function changeLayer(step) {
  const index = LAYERS.indexOf(chosen("layer")) + step;
  const option = all("[name=layer] option, input[name=layer]")[index];
  if (option) option.selected = option.checked = true;
  draw();
}

function onKey(event) {
  if (event.key === "Escape") point(null);
  const box = event.target.closest("[role=application]");
  if (!box || event.metaKey) return;
  if (box.matches(".excerpt") && "[]".includes(event.key)) return changeLayer(event.key === "]" ? 1 : -1);
  const items = all(ITEMS, box);
  const item = lastVisited.get(box) ?? items[0];
  const [at, right] = [items.indexOf(item), getComputedStyle(box).direction === "rtl" ? -1 : 1];
  const moves = {
    ArrowLeft: () => items[at - right],
    ArrowRight: () => items[at + right],
    Home: () => items[0],
    End: () => items.at(-1),
    ArrowUp: () => onNextLine(items, item, -1),
    ArrowDown: () => onNextLine(items, item, 1),
  };
  if (!(event.key in moves) || event.altKey || event.ctrlKey) return; // Alt+Left is the browser's Back.
  event.preventDefault();
  visit(box, moves[event.key]() ?? item);
}

all(".excerpt").forEach((box, index) => {
  for (const { text, tokens } of EXCERPTS[index]) {
    if (!tokens.length) {
      add(box, "hr");
      continue;
    }
    // Each line of a token has its own span, so that a span can be a box with a number above it.
    const token = add(box, "span", "", "token");
    for (const line of text.split(/(?<=\n)/)) {
      add(token, "span", line.replace("\n", "↵"));
      if (line.endsWith("\n")) token.append("\n");
    }
    tokensOf.set(token, tokens);
  }
});
for (const button of all("input[name=expert]").slice(1)) {
  button.parentElement.className = "expert";
  paint(button.parentElement, [Number(button.value)]);
}
for (const box of all("[role=application]")) {
  const resume = () => visit(box, lastVisited.get(box) ?? box.querySelector(ITEMS));
  box.addEventListener("focus", () => box.matches(":focus-visible") && resume());
  box.addEventListener("blur", () => box.contains(cursor) && point(null));
  box.addEventListener("click", ({ target }) => target.closest(ITEMS) && visit(box, target.closest(ITEMS)));
}
document.addEventListener("keydown", onKey);
document.addEventListener("change", draw);
// Not mouseover, which also fires when the keyboard scrolls the page under a resting mouse.
document.addEventListener("mousemove", ({ target }) => point(target.closest?.(ITEMS)));
document.addEventListener("scroll", placeTip, true);
addEventListener("resize", placeTip);
// After Back or a reload, the browser restores the controls later than this script runs, and fires no change.
addEventListener("pageshow", draw);
draw();
