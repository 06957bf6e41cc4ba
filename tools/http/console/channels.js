// The list of channels, and one channel's policy above its events.

import { dotted, element, facts, link, prose, render } from "./dom.js";
import { count, counted, duration, exactSize, size } from "./format.js";
import { poll, Task } from "./polling.js";
import { get } from "./service.js";
import { amount, byName, empty, listing, search, showSearch } from "./table.js";
import { hrefOf } from "./view.js";

// The node may have to read its journal in order to count what waits.
const REFRESH_MS = 10000;
const NAMED = 5;

const COLUMNS = [
  { heading: "Channel", kind: "name", cell: ({ name }) => link(hrefOf("events", { channel: name }), dotted(name), "opens") },
  { heading: "Events", kind: "number", cell: (row) => amount(row.events), size: (row) => row.events },
  { heading: "Size", kind: "number", cell: (row) => size(row.bytes), size: (row) => row.bytes },
  {
    heading: "Waiting", kind: "number", hint: "Events that are kept because someone has not taken them",
    cell: (row) => amount(row.waiting), size: (row) => row.waiting,
  },
  {
    heading: "Dropped", kind: "number", hint: "Events that went before any peer or consumer had taken them",
    cell: ({ dropped_untaken: lost }) => (lost ? element("span.bad", count(lost)) : amount(0)), size: (row) => row.dropped_untaken,
  },
  { heading: "Policy", kind: "prose", cell: (row) => tagsOf(row.policy) },
];

const fetching = new Task();
let channels = null;
let failure = null;

export function watchChannels(isWanted, onChange) {
  if (!isWanted) return fetching.stop();
  fetching.want("channels", (signal) => poll(REFRESH_MS, signal, async () => {
    const rows = await get("channels", {}, signal);
    channels = rows.sort((one, other) => Boolean(other.dropped_untaken) - Boolean(one.dropped_untaken) || byName(one, other));
    failure = null;
    onChange();
  }, (error) => {
    failure = error.message;
    onChange();
  }));
}

function wordsOf({ priority, age, size, latest, until_peer, until_consumer }) {
  return [
    priority !== "normal" && `${priority} priority`,
    age && `age ${duration(age)}`,
    size && `size ${exactSize(size)}`,
    latest && "latest only",
    until_peer.length && `until peer ${until_peer.join(", ")}`,
    until_consumer.length && `until consumer ${until_consumer.join(", ")}`,
  ].filter(Boolean);
}

const tagsOf = (policy) => wordsOf(policy).map((words) => [element("span.tag", words), " "]);

export function showChannels(view) {
  showSearch("channel-search", view);
  render("channels-note", prose(failure));
  if (!channels) return render("channels", !failure && empty("Loading…"));
  const found = search(channels, view, (row) => [row.name, wordsOf(row.policy)]);
  const total = (field) => found.reduce((sum, row) => sum + row[field], 0);
  render("channel-totals", `${counted(found.length, "channel")}, ${counted(total("events"), "event")}, ${size(total("bytes"))}`);
  render("channels", channels.length ? listing(COLUMNS, found, view) : empty("Nothing has been published yet."));
}

export function showChannel(name) {
  const row = name && channels?.find((row) => row.name === name);
  if (!row) return render("channel");
  const tags = tagsOf(row.policy);
  render("channel", element("h2", dotted(name)), facts([
    ["Events", count(row.events)],
    ["Size", size(row.bytes)],
    ["Policy", tags.length ? tags : "none, so the node’s own retention applies"],
    ["Waiting", waitingOf(row)],
    ["Dropped untaken", row.dropped_untaken > 0 && element("span.bad", count(row.dropped_untaken))],
  ]));
}

function waitingOf(row) {
  const takers = Object.entries(row.waiting_for).sort(([, one], [, other]) => other - one);
  const named = takers.slice(0, NAMED).map(([who, events]) => `${count(events)} for ${who}`).join(", ");
  return takers.length > NAMED ? `${named}, and ${count(takers.length - NAMED)} more` : named;
}
