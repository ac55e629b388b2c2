// Users' text only ever goes through textContent, so it cannot become markup.
const byId = (id) => document.getElementById(id);
const runs = JSON.parse(byId("data").textContent);
const COLOURS = ["#eceff3", "#d3e8fb", "#a9d6f5", "#a5e3c0", "#f7e18b", "#f9bd8b"];
const NODE = { width: 150, height: 24, column: 185, row: 31 };
let sample, round;

function add(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function band(parent, tokens, text) {
  const style = `background: ${COLOURS[Math.min(tokens, COLOURS.length) - 1]}`;
  return add(parent, "span", { style, title: `${tokens} token${tokens === 1 ? "" : "s"}` }, text);
}

function fill(select, names) {
  select.replaceChildren();
  names.forEach((name, index) => add(select, "option", { value: index }, name));
}

const spell = (token) => JSON.stringify(sample.trace.pieces[token] ?? token);

function showRun() {
  fill(byId("sample"), runs[byId("run").value].samples.map((each) => each.title));
  showSample();
}

function showSample() {
  sample = runs[byId("run").value].samples[byId("sample").value];
  byId("output").replaceChildren();
  // The first band is the token from prefill, which has no tree.
  sample?.pieces.forEach((piece, index) => {
    band(byId("output"), sample.rounds[index], piece).onclick = () => showRound(index - 1);
  });
  byId("stepper").hidden = !sample?.trace?.rounds.length;
  byId("untraced").hidden = !byId("stepper").hidden;
  showRound(0);
}

function showRound(index) {
  const entry = sample?.trace?.rounds[index];
  if (!entry) return;
  round = index;
  const total = sample.trace.rounds.length;
  const cause = sample.trace.causes ? `, and ended by ${sample.trace.causes[round]}` : "";
  byId("caption").textContent = `Round ${round + 1} of ${total} emitted ${entry.emitted.map(spell).join(" ")}${cause}`;
  byId("previous").disabled = round === 0;
  byId("next").disabled = round === total - 1;
  [...byId("output").children].forEach((span, place) => span.classList.toggle("current", place === round + 1));
  drawTree(entry);
}

function drawTree({ tokens, parents, scores, path }) {
  const places = [];
  let rows = 0;
  (function place(node, depth) {
    places[node] = { x: 2 + depth * NODE.column, y: 2 + rows * NODE.row };
    const children = [...parents.keys()].filter((child) => parents[child] === node);
    children.forEach((child) => place(child, depth + 1));
    if (!children.length) rows += 1;
  })(0, 0);

  const svg = byId("tree");
  svg.replaceChildren();
  svg.setAttribute("width", Math.max(...places.map(({ x }) => x)) + NODE.width + 4);
  svg.setAttribute("height", rows * NODE.row);
  // The accepted path goes last, so that it is drawn on top.
  for (const node of [...tokens.keys()].sort((a, b) => path.includes(a) - path.includes(b))) {
    const { x, y } = places[node];
    const group = add(svg, "g", { class: path.includes(node) ? "node accepted" : "node" });
    if (node > 0) {
      const from = places[parents[node]];
      add(group, "path", { d: `M${from.x + NODE.width} ${from.y + 12}H${x - 16}V${y + 12}H${x}` });
    }
    const label = spell(tokens[node]);
    add(group, "title", {}, `${label}, id ${tokens[node]}`);
    add(group, "rect", { x, y, width: NODE.width, height: NODE.height, rx: 4 });
    add(group, "text", { x: x + 6, y: y + 16 }, label.length > 15 ? `${label.slice(0, 14)}…` : label);
    const chance = node === 0 || scores[node] === null ? "" : `${Math.round(100 * Math.exp(scores[node]))}%`;
    add(group, "text", { x: x + NODE.width - 5, y: y + 16, class: "chance" }, chance);
  }
}

COLOURS.forEach((_, index) => band(byId("legend"), index + 1, `${index + 1}${index === COLOURS.length - 1 ? "+" : ""}`));
fill(byId("run"), runs.map((run) => run.name));
byId("run").value = Math.max(0, runs.findLastIndex((run) => run.samples.some((each) => each.trace)));
byId("run").onchange = showRun;
byId("sample").onchange = showSample;
byId("previous").onclick = () => showRound(round - 1);
byId("next").onclick = () => showRound(round + 1);
showRun();
