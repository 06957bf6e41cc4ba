// Tables, and the searching, sorting and lengthening of long ones.
//
// A column is {heading, cell(row), kind, hint, size(row)}. `kind` is its cells' classes, and with
// `size` a click on its heading puts the largest first.

import { byId, element, hasSelection, link } from "./dom.js";
import { count } from "./format.js";
import { amendView, hrefWith } from "./view.js";

const ROWS_AT_ONCE = 100;
const DOUBLE_CLICK_MS = 250;
const NAMES = new Intl.Collator("en", { numeric: true });

// A click anywhere in a row follows the link in it that has the class "opens".
export const tableRow = (columns, row, key) =>
  element("tr", { key }, columns.map(({ heading, kind = "", cell }) =>
    element(`td.${kind}`, { "data-heading": heading }, cell(row))));

export const table = (columns, lines, sortedBy) =>
  element("table",
    element("thead", element("tr", columns.map((column) => headingOf(column, sortedBy)))),
    element("tbody", lines));

export const empty = (text) => element("p.empty", text);

export const amount = (number) => element(number ? "span" : "span.none", count(number));

function headingOf({ heading, kind = "", hint, size }, sortedBy) {
  const isSorted = size && heading === sortedBy;
  return element(`th.${kind}`, { title: hint, "aria-sort": isSorted ? "descending" : null },
    size ? link(hrefWith({ sort: isSorted ? null : heading }), heading) : heading);
}

// The rows that hold every word of the view's search.
export function search(rows, view, wordsOf) {
  const sought = (view.search ?? "").toLowerCase().split(/[\s*]+/).filter(Boolean);
  return rows.filter((row) => {
    const words = sought.length ? wordsOf(row).flat().join(" ").toLowerCase() : "";
    return sought.every((word) => words.includes(word));
  });
}

// The first of what `search` found. Each row has a `name`.
export function listing(columns, found, view) {
  if (!found.length) return empty(view.search ? `Nothing matches “${view.search}”.` : "There are none.");
  const size = columns.find(({ heading }) => heading === view.sort)?.size;
  if (size) found.sort((one, other) => size(other) - size(one));
  const shown = Math.max(Number.parseInt(view.rows) || 0, ROWS_AT_ONCE);
  return [
    table(columns, found.slice(0, shown).map((row) => tableRow(columns, row, row.name)), view.sort),
    found.length > shown && element("p.tools.last",
      element("span.faint", `${count(shown)} of ${count(found.length)}`),
      link(hrefWith({ rows: shown + 2 * ROWS_AT_ONCE }), "Show more", "button")),
  ];
}

export const byName = (one, other) => NAMES.compare(one.name, other.name);

export function showSearch(id, view) {
  if (byId(id).value !== (view.search ?? "")) byId(id).value = view.search ?? "";
}

export function setUpTables() {
  for (const field of document.querySelectorAll("input[type=search]")) {
    field.addEventListener("input", () => amendView({ search: field.value, rows: null }));
  }
  document.addEventListener("click", ({ target }) => {
    const row = target.closest("tr");
    const href = !target.closest("a") && row?.querySelector("a.opens")?.href;
    // The click may turn out to be half of a double one, which selects a word.
    if (href) setTimeout(() => hasSelection(row) || location.assign(href), DOUBLE_CLICK_MS);
  });
}
