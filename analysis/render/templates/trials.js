// The table of all trials.
const PAGE_SIZE = 25;
const getElement = (name) => document.getElementById(`trial-${name}`);
const stages = pageData.stages;
const collator = new Intl.Collator("en", { numeric: true });
const view = { column: null, sign: 1, start: 0, rows: [] };
const getCurrentStage = () => stages[getElement("stage").selectedIndex];

// In both directions, numbers come first, then text such as NaN, then empty cells.
function compareValues(a, b) {
  const getTypeRank = (value) => (typeof value === "number" ? 0 : value === null ? 2 : 1);
  if (getTypeRank(a) !== getTypeRank(b)) return getTypeRank(a) - getTypeRank(b);
  if (a === null) return 0;
  return view.sign * (typeof a === "number" ? a - b : collator.compare(a, b));
}

// A term is `column=value` for an exact match, or else a substring of any cell.
function makePredicate(term) {
  const toLowerText = (value) => String(value ?? "").toLowerCase();
  const names = getCurrentStage().columns.map(toLowerText);
  const column = names.findIndex((name) => term.startsWith(`${name}=`));
  if (column < 0) return (row) => row.some((value) => toLowerText(value).includes(term));
  return (row) => toLowerText(row[column]) === term.slice(names[column].length + 1);
}

function updateRows() {
  const terms = getElement("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
  const predicates = terms.map(makePredicate);
  view.rows = getCurrentStage().rows.filter((row) => predicates.every((predicate) => predicate(row)));
  if (view.column !== null) view.rows.sort((a, b) => compareValues(a[view.column], b[view.column]));
  showPage(0);
}

function showPage(start) {
  view.start = start;
  const table = getElement("table");
  const headings = table.tHead.rows[0].cells;
  const pageRows = view.rows.slice(start, start + PAGE_SIZE);
  table.tBodies[0].replaceChildren();
  for (const row of pageRows) {
    const tableRow = table.tBodies[0].insertRow();
    row.forEach((value, column) => {
      const cell = tableRow.insertCell();
      cell.append(column === 0 ? createTrialLink(value) : (value ?? ""));
      cell.className = headings[column].className;
      if (value === "failed" || value === "diverged") cell.classList.add("warning");
    });
  }
  fitTable(table);
  const rowCount = view.rows.length;
  const range = `${start + 1}–${start + pageRows.length} of ${rowCount}`;
  getElement("count").textContent = rowCount ? range : "No match";
  getElement("previous").disabled = start === 0;
  getElement("next").disabled = start + PAGE_SIZE >= rowCount;
}

function sortByColumn(column, heading) {
  view.sign = view.column === column ? -view.sign : 1;
  view.column = column;
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", view.sign > 0 ? "ascending" : "descending");
  updateRows();
}

function showStage() {
  view.column = null;
  getElement("table").classList.toggle("has-errors", getCurrentStage().columns.at(-1) === "error");
  const head = getElement("table").tHead;
  head.replaceChildren();
  const tableRow = head.insertRow();
  getCurrentStage().columns.forEach((name, column) => {
    const heading = tableRow.appendChild(document.createElement("th"));
    heading.appendChild(document.createElement("button")).textContent = name;
    const isNumeric = getCurrentStage().rows.some((row) => typeof row[column] === "number");
    if (isNumeric) heading.className = "number";
    heading.addEventListener("click", () => sortByColumn(column, heading));
  });
  updateRows();
}

function createTrialLink(id, text = id) {
  return createElement("a", { href: `#trial=${encodeURIComponent(id)}` }, text);
}

function initTrialTable() {
  const largestStage = stages.reduce((a, b) => (b.rows.length > a.rows.length ? b : a));
  for (const stage of stages) {
    const label = `${stage.stage} (${stage.rows.length})`;
    getElement("stage").add(new Option(label, stage.stage, false, stage === largestStage));
  }
  getElement("stage").addEventListener("change", showStage);
  getElement("filter").addEventListener("input", updateRows);
  getElement("previous").addEventListener("click", () => showPage(view.start - PAGE_SIZE));
  getElement("next").addEventListener("click", () => showPage(view.start + PAGE_SIZE));
  getElement("table").tBodies[0].addEventListener("click", (event) => {
    if (event.target.closest("a") || !getSelection().isCollapsed) return;
    event.target.closest("tr")?.querySelector("a").click();
  });
  showStage();
}

if (stages.length) initTrialTable();
