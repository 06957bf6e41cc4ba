// The first page: what needs attention, the whole fleet at a glance, the node, and its audit.

import { RISKS } from "./consumers.js";
import { element, facts, link, prose, render } from "./dom.js";
import { hasProblem, isSilent, isWell, itLacks, linkOf, problemsOf, toneOf } from "./fleet.js";
import { count, counted, dateAndTime, duration, size } from "./format.js";
import { empty, table, tableRow } from "./table.js";
import { showThroughput } from "./throughput.js";
import { hrefOf, hrefWith } from "./view.js";

const ITEMS_OF_A_KIND = 5;
const AUDIT_ROWS = 6;
const MOST_TILES = 1000;

const ACTORS = [
  { heading: "Actor", cell: ([role]) => role },
  { heading: "State", cell: ([, { state }]) => element(`span.${state === "running" ? "good" : "bad"}`, state) },
  { heading: "Restarts", kind: "number", cell: ([, actor]) => count(actor.restarts) },
  { heading: "Memory", kind: "number", cell: ([, actor]) => size(actor.rss_bytes) },
];

const AUDIT = [
  { heading: "Time", kind: "time", cell: (record) => dateAndTime(record.time) },
  { heading: "Kind", kind: "kind", cell: (record) => record.kind },
  { heading: "What happened", kind: "prose", cell: (record) => prose(record.message) },
];

export function showOverview(view, report, audit) {
  showAudit(view, audit);
  showThroughput();
  if (!report) return;
  const items = troubleOf(report, view);
  render("trouble", items.length ? element("ul.items", items) : element("p.calm", "Nothing does."));
  showFleet(report.status.peers);
  showNode(report.status);
}

function troubleOf({ status, now }, view) {
  const peerLink = (peer) => link(hrefWith({ peer: peer.name }), peer.name);
  const silent = status.peers.filter((peer) => isSilent(peer) && !hasProblem(peer));
  const lacks = (peer) => (itLacks(peer) ? `, and lacks ${counted(itLacks(peer), "event")}` : "");
  const everyHole = view.holes ? Infinity : ITEMS_OF_A_KIND;
  return [
    status.problems.map((problem) => item(`node ${problem}`, "bad", "This node", problem)),
    some(status.peers.filter(hasProblem), "peers with a problem", hrefOf("peers", { only: "problem" }), (peer) =>
      item(`peer ${peer.name}`, "bad", peerLink(peer), problemsOf(peer).join("; "))),
    some(status.consumers_at_risk, "consumers at risk", hrefOf("consumers"), ({ name, state }) =>
      item(`consumer ${name}`, RISKS[state].tone, link(hrefOf("consumers", { search: name }), name), RISKS[state].text)),
    some(status.holes, "holes", hrefWith({ holes: "all" }), (hole) =>
      item(`hole ${hole.channel} ${hole.origin} ${hole.first}`, "warn", link(hrefOf("events", { channel: hole.channel }), hole.channel),
        `a hole: we lack ${counted(hole.events, "event")} from ${hole.origin_name ?? hole.origin}`), everyHole),
    some(silent, "silent peers", hrefOf("peers", { only: "silent" }), (peer) =>
      item(`peer ${peer.name}`, "warn", peerLink(peer), linkOf(peer, now) + lacks(peer))),
  ].flat();
}

const item = (key, tone, who, what) => element("li", { key }, element(`b.dot.${tone}`, who), " ", element("span", prose(what)));

function some(rows, plural, href, itemOf, most = ITEMS_OF_A_KIND) {
  if (rows.length <= most + 1) return rows.map(itemOf);
  const rest = link(href, `and ${count(rows.length - most)} more ${plural}`);
  return [...rows.slice(0, most).map(itemOf), element("li.rest", { key: plural }, rest)];
}

function showFleet(peers) {
  const total = (lacks) => peers.reduce((sum, peer) => sum + (lacks(peer) ?? 0), 0);
  const figure = (number, text, tone, href) =>
    element("a", { href }, element(`b.${number ? tone : "faint"}`, count(number)), " ", text);
  // The list of peers serves those who use a keyboard or a screen reader.
  const tile = (peer) =>
    element(`a.${toneOf(peer)}`, { key: peer.name, href: hrefWith({ peer: peer.name }), title: peer.name, tabindex: -1 });
  render("fleet", element("h2", "Fleet"), !peers.length ? empty("No peers are listed.") : [
    element("div.figures",
      figure(peers.filter(hasProblem).length, "with a problem", "bad", hrefOf("peers", { only: "problem" })),
      figure(peers.filter(isSilent).length, "silent", "warn", hrefOf("peers", { only: "silent" })),
      figure(peers.filter(isWell).length, "well", "good", hrefOf("peers", { only: "well" }))),
    element("div.tiles", { "aria-hidden": "true" }, peers.slice(0, MOST_TILES).map(tile)),
    facts([
      ["We lack", link(hrefOf("peers", { sort: "We lack" }), counted(total((peer) => peer.behind), "event"))],
      ["They lack", link(hrefOf("peers", { sort: "It lacks" }), counted(total(itLacks), "event"))],
    ]),
  ]);
}

function showNode(status) {
  const { forecast, journal_bytes, disk_free_bytes } = status;
  render("facts", facts([
    ["Version", status.version],
    ["Listens on", status.address],
    ["Disk", journal_bytes != null && `${size(journal_bytes)} stored, ${size(disk_free_bytes)} free`],
    ["Can be offline", forecast &&
      `${duration(forecast.seconds)}, and then it ${forecast.outcome} events of ${forecast.channel} (${forecast.limit})`],
  ]));
  render("actors", table(ACTORS, Object.entries(status.actors).map((actor) => tableRow(ACTORS, actor, actor[0]))));
}

function showAudit(view, audit) {
  const records = [...audit].reverse().slice(0, view.audit ? Infinity : AUDIT_ROWS);
  render("audit", !records.length ? empty("Nothing has been recorded.") : [
    table(AUDIT, records.map((record) => tableRow(AUDIT, record, record.time + record.message))),
    records.length < audit.length && element("p.rest", link(hrefWith({ audit: "all" }), `Show the last ${audit.length}`)),
  ]);
}
