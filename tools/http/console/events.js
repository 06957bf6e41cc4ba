// The list of events: the newest as they come, or a page from the past.

import { byId, dotted, element, hasSelection, link, prose, render } from "./dom.js";
import { dateAndTime, parseMoment, ZONE } from "./format.js";
import { poll, Task } from "./polling.js";
import { empty, table, tableRow } from "./table.js";
import { fetchStretch, pageOf, withNews } from "./timeline.js";
import { currentView, hrefOf, hrefWith } from "./view.js";

const REFRESH_MS = 1000;

const COLUMNS = [
  { heading: "Time", kind: "time", cell: (event) => link(hrefWith({ event: event.cursor }), dateAndTime(event.time), "opens") },
  { heading: "Channel", kind: "name", cell: ({ channel }) => link(hrefOf("events", { channel }), dotted(channel)) },
  { heading: "Type", kind: "type", cell: (event) => event.type },
  { heading: "Subject", kind: "subject", cell: (event) => event.subject },
  { heading: "Origin", kind: "origin", cell: (event) => event.origin },
  { heading: "Data", kind: "data", cell: (event) => event.data },
];

const fetching = new Task();
let page = null;
let isSearching = false;
let isPaused = false;
let failure = null;

const filterOf = ({ channel, type, subject }) => ({ channel, type, subject });
const placeOf = ({ after, until, time }) => ({ after: after || null, until: until || null, time: time || null });
const isLive = (view) => Object.values(placeOf(view)).every((field) => field === null);

export function setUpEvents() {
  render("zone", `Times are the events’ own, in ${ZONE}. The last to arrive is first.`);
  byId("filter").addEventListener("submit", (event) => {
    event.preventDefault();
    const { channel, type, subject, time } = Object.fromEntries(new FormData(event.target));
    location.hash = hrefOf("events", { channel: channel.trim(), type, subject, time: parseMoment(time.trim()) });
    // The view may be the same as before, and it is then tried again.
    fetching.stop();
    watchEvents(currentView());
  });
  byId("pause").addEventListener("click", () => {
    isPaused = !isPaused;
    showEvents();
  });
}

export function watchEvents(view) {
  if (!view) return fetching.stop();
  fetching.want(JSON.stringify([filterOf(view), placeOf(view)]), (signal) => {
    [page, failure, isPaused, isSearching] = [null, null, false, true];
    const fields = { ...filterOf(view), time: view.time && dateAndTime(view.time) };
    for (const [name, value] of Object.entries(fields)) byId("filter").elements[name].value = value ?? "";
    scrollTo(0, 0);
    poll(REFRESH_MS, signal, () => refresh(view, signal), (error) => {
      failure = error;
      if (!error.retryable) page = null;
      showEvents();
      return !error.retryable;
    });
  });
  showEvents();
}

// Returns true once there is nothing more to fetch.
async function refresh(view, signal) {
  if (isSearching) {
    const place = placeOf(view);
    const take = (stretch) => (page = pageOf(stretch, place.after && !place.until && !place.time));
    take(await fetchStretch({ ...filterOf(view), ...place }, signal, (part) => take(part) && showEvents()));
    isSearching = false;
  } else if (!whyHeld()) {
    const renewed = await withNews(page, filterOf(view), signal);
    if (!whyHeld()) [page, isSearching] = [renewed, !renewed];
  }
  failure = null;
  showEvents();
  return !isLive(view);
}

// Rows must not move under whoever is reading them. What arrives meanwhile is fetched afterwards.
function whyHeld() {
  const list = byId("events");
  if (isPaused) return "Paused";
  if (byId("event-dialog").open) return "Held while an event is open";
  if (hasSelection(list) || list.matches(":active")) return "Held while text is selected";
  return list.getBoundingClientRect().top < 0 ? "Held until you scroll back up" : null;
}

function showEvents() {
  const view = currentView();
  const isRefused = failure && !failure.retryable;
  render("events-note", prose(failure?.message));
  render("events-state", !isRefused && stateOf(view));
  render("pause", isPaused ? "Resume" : "Pause");
  byId("pause").hidden = !isLive(view) || isRefused;
  for (const id of ["paging", "paging-below"]) render(id, pagingOf(view));
  if (page?.rows.length) render("events", table(COLUMNS, page.rows.map((row) => lineOf(row, view))));
  else render("events", page && !isSearching && empty(whyEmpty(view)));
}

function stateOf(view) {
  if (failure) return element("span.dot.bad", "Trying again");
  if (isSearching) return element("span.dot.faint", "Searching…");
  if (!isLive(view)) return element("span.dot.faint", view.time ? `Arrived by ${dateAndTime(view.time)}` : "From the past");
  if (whyHeld()) return element("span.dot.warn", whyHeld());
  return [element("span.dot.good", "Live"), page.rows.some((row) => row.isGap) && element("span.warn", " with gaps, marked below")];
}

function whyEmpty(view) {
  if (isLive(view)) return "No event matches yet.";
  return view.after ? "No newer event matches." : "No event that is kept had arrived by then and matches.";
}

const hrefAt = (view, place) => hrefOf("events", { ...filterOf(view), ...place });

function pagingOf(view) {
  const step = (text, isOpen, place) => element("a", { href: isOpen ? hrefAt(view, place) : null }, text);
  const { older, newer } = isSearching ? {} : page ?? {};
  if (isLive(view) && page && !isSearching && older == null) return null;
  return [
    step("Newest", !isLive(view), {}),
    step("Newer", !isLive(view) && newer != null, { after: newer }),
    step("Older", older != null, { until: older }),
    step("Oldest", older != null, { after: 0 }),
  ];
}

function lineOf(row, view) {
  if (!row.isGap) return tableRow(COLUMNS, row, row.cursor);
  return element("tr.gap", { key: `gap ${row.seq}` }, element("td", { colspan: COLUMNS.length },
    "More arrived here than the live list shows. ", link(hrefAt(view, { until: row.seq }), "Show them", "opens")));
}
