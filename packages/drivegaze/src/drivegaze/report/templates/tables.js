// Adds sorting and searching to the tables. All rows are visible if scripts are disabled.
const getText = (row, column) => row.cells[column].textContent.trim();
const getNumber = (row, column) => parseFloat(getText(row, column).replace("\u2212", "-").replaceAll(",", ""));
const collator = new Intl.Collator(undefined, { numeric: true });

for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => {
    const header = button.parentElement;
    const body = header.closest("table").tBodies[0];
    const isText = header.classList.contains("text");
    const previousOrder = header.getAttribute("aria-sort");
    const sign = (previousOrder ? previousOrder === "descending" : isText) ? 1 : -1;
    const keyedRows = [...body.rows].map((row) => [(isText ? getText : getNumber)(row, header.cellIndex), row]);
    keyedRows.sort(([a], [b]) => (isText ? sign * collator.compare(a, b) : isNaN(a) - isNaN(b) || sign * (a - b) || 0));
    for (const cell of header.parentElement.cells) cell.removeAttribute("aria-sort");
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    body.replaceChildren();
    for (const [, row] of keyedRows) body.append(row);
    filterClipRows();
  });
}

// A browser takes seconds to lay out ten thousand rows.
const MAX_VISIBLE_ROWS = 500;
const searchInput = document.querySelector("#search");

function filterClipRows() {
  const query = searchInput.value.trim().toLowerCase();
  let matchCount = 0;
  for (const row of [...document.querySelector("#clip-table").tBodies[0].rows]) {
    row.hidden = !getText(row, 0).toLowerCase().includes(query) || ++matchCount > MAX_VISIBLE_ROWS;
  }
  const status = `Showing ${MAX_VISIBLE_ROWS} of ${matchCount.toLocaleString("en")} clips. Sort or search to see others.`;
  document.querySelector("#search-status").textContent = matchCount > MAX_VISIBLE_ROWS ? status : "";
}

searchInput.addEventListener("input", filterClipRows);
filterClipRows();
