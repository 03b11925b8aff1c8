// The dialog with one trial's details. The address `#trial=ID` opens it.
const PLOT = { left: 62, right: 312, top: 8, bottom: 122 };
const trialIds = stages.flatMap((stage) => stage.rows.map((row) => row[0]));

async function loadDetails(trialIndex) {
  const text = pageData.chunks[Math.floor(trialIndex / pageData.chunkSize)];
  const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return (await new Response(stream).json())[trialIndex % pageData.chunkSize];
}

function createShape(name, attributes, ...children) {
  const shape = document.createElementNS("http://www.w3.org/2000/svg", name);
  for (const [key, value] of Object.entries(attributes)) shape.setAttribute(key, value);
  shape.append(...children);
  return shape;
}

// Returns the range of `values`, and a function from a value to a position. Halves cannot overflow.
function createScale(values, start, end) {
  const [min, max] = [Math.min(...values), Math.max(...values)];
  const toFraction = (value) => (min === max ? 0.5 : (value / 2 - min / 2) / (max / 2 - min / 2));
  return { min, max, toPosition: (value) => start + toFraction(value) * (end - start) };
}

function formatTick(value) {
  return String(value).length > 8 ? value.toPrecision(3) : String(value);
}

// A null value was not finite, and leaves a gap in the line.
function createCurve([name, steps, values]) {
  const finiteValues = values.filter((value) => value !== null);
  const gapNote = finiteValues.length < values.length ? " (has values that are not finite)" : "";
  const figure = createElement("figure", {}, createElement("figcaption", {}, name + gapNote));
  if (!finiteValues.length) return figure;
  const x = createScale(steps, PLOT.left, PLOT.right);
  const y = createScale(finiteValues, PLOT.bottom, PLOT.top);
  const svg = createShape("svg", { viewBox: "0 0 320 142", role: "img", "aria-label": `${name} by step` });
  const addLabel = (text, x, y, anchor) => svg.append(createShape("text", { x, y, "text-anchor": anchor }, text));
  const commands = values.map((value, index) => {
    if (value === null) return "";
    const [cx, cy] = [x.toPosition(steps[index]), y.toPosition(value)];
    const title = createShape("title", {}, `${value} at step ${steps[index]}`);
    svg.append(createShape("circle", { cx, cy, r: values.length > 40 ? 1 : 2 }, title));
    return `${index && values[index - 1] !== null ? "L" : "M"}${cx} ${cy}`;
  });
  svg.prepend(
    createShape("path", { class: "axis", d: `M${PLOT.left} ${PLOT.top}V${PLOT.bottom}H${PLOT.right}` }),
    createShape("path", { class: "line", d: commands.join("") }),
  );
  for (const value of new Set([y.min, y.max])) addLabel(formatTick(value), PLOT.left - 5, y.toPosition(value) + 4, "end");
  addLabel(`step ${formatTick(x.min)}`, PLOT.left, PLOT.bottom + 16, "start");
  addLabel(formatTick(x.max), PLOT.right, PLOT.bottom + 16, "end");
  figure.append(svg);
  return figure;
}

function createList(entries) {
  const items = entries.flatMap(([name, value]) => [createElement("dt", {}, name), createElement("dd", {}, value)]);
  return entries.length ? createElement("dl", {}, ...items) : null;
}

function showDetails(id, trial) {
  const createText = (text) => (text ? createElement("pre", {}, text) : null);
  const curves = trial.curves.map(createCurve);
  const parts = [
    ["Error", createText(trial.error)],
    ["Curves", curves.length && createElement("div", { className: "curves" }, ...curves)],
    ["Results", createList(trial.metrics)],
    ["Parameters", createList(trial.params)],
    ["Inputs", createList(trial.inputs.map(([stage, inputId]) => [stage, createTrialLink(inputId)]))],
    ["Directory", createText(trial.directory)],
    ["End of the output", createText(trial.log)],
    ["Environment", createList(trial.environment)],
  ];
  const elements = parts.flatMap(([title, part]) => (part ? [createElement("h3", {}, title), part] : []));
  getElement("title").textContent = `Trial ${id}`;
  getElement("content").replaceChildren(createList(trial.summary), ...elements);
  if (!getElement("details").open) getElement("details").showModal();
  getElement("details").scrollTop = 0;
}

async function followAddress() {
  const id = new URLSearchParams(location.hash.slice(1)).get("trial");
  const trialIndex = trialIds.indexOf(id);
  if (trialIndex < 0) return getElement("details").close();
  showDetails(id, await loadDetails(trialIndex));
}

getElement("details").addEventListener("close", () => {
  if (location.hash.startsWith("#trial=")) history.replaceState(null, "", location.href.split("#")[0]);
});
addEventListener("hashchange", followAddress);
followAddress();
