// The page's data, the fit of its tables to a phone and to paper, and the copy button.
"use strict";
const pageData = JSON.parse(document.getElementById("page-data").textContent);
const PRINT_WIDTH = 660; // in pixels: A4 or Letter with margins of up to 17 mm
const MIN_PRINT_ZOOM = 0.65;
const isNarrow = matchMedia("(max-width: 60rem)");
let isPrinting = false;

function createElement(name, properties, ...children) {
  const element = Object.assign(document.createElement(name), properties);
  element.append(...children);
  return element;
}

function measureMinWidth(table) {
  table.classList.remove("stacked");
  table.style.cssText = "width: 0; min-width: 0; zoom: 1";
  const width = table.offsetWidth;
  table.style.cssText = "";
  return width;
}

// On a wide screen a table scrolls. Elsewhere one that is too wide is scaled down or stacked.
function fitTable(table) {
  if (!isPrinting && !isNarrow.matches) return table.classList.remove("stacked");
  const width = measureMinWidth(table);
  const zoom = Math.min(1, PRINT_WIDTH / width);
  if (isPrinting ? zoom >= MIN_PRINT_ZOOM : width <= document.querySelector("main").clientWidth) {
    return table.style.setProperty("--print-zoom", zoom);
  }
  const labels = Array.from(table.tHead.rows[0].cells, (cell) => cell.textContent);
  for (const row of table.tBodies[0].rows) {
    for (const cell of row.cells) cell.dataset.label = labels[cell.cellIndex];
  }
  table.classList.add("stacked");
}

function fitTables(root = document) {
  for (const table of root.querySelectorAll("table")) {
    if (table.rows.length && (isPrinting || !table.closest("details:not([open])"))) fitTable(table);
  }
}

let detailsOpenedForPrint = [];
function setPrinting(value) {
  if (value === isPrinting) return;
  isPrinting = value;
  if (value) detailsOpenedForPrint = [...document.querySelectorAll("details:not([open])")];
  for (const details of detailsOpenedForPrint) details.open = value;
  fitTables();
}

let fittedWidth = innerWidth;
addEventListener("resize", () => {
  if (fittedWidth !== innerWidth) fitTables(); // A phone's toolbar changes only the height.
  fittedWidth = innerWidth;
});
addEventListener("beforeprint", () => setPrinting(true));
addEventListener("afterprint", () => setPrinting(false));
matchMedia("print").addEventListener("change", (event) => setPrinting(event.matches));
document.addEventListener("toggle", (event) => fitTables(event.target), true);
fitTables();

// The clipboard API is missing on a page that is served over plain HTTP; the copy event is not.
document.getElementById("copy-results")?.addEventListener("click", () => {
  const setData = (event) => {
    event.clipboardData.setData("text/plain", pageData.spreadsheet);
    event.preventDefault();
  };
  document.addEventListener("copy", setData);
  const isCopied = document.execCommand("copy");
  document.removeEventListener("copy", setData);
  document.getElementById("copy-status").textContent = isCopied ? "Copied." : "Open results.csv instead.";
});
