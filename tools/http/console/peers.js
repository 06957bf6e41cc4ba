// The list of peers, and one peer in full.

import { showDialog } from "./dialog.js";
import { element, facts, link, prose, render } from "./dom.js";
import { hasProblem, isSilent, isWell, itLacks, linkOf, problemsOf, toneOf } from "./fleet.js";
import { count, counted, dateAndTime, size } from "./format.js";
import { amount, empty, listing, search, showSearch } from "./table.js";
import { hrefOf, hrefWith } from "./view.js";

const KINDS = [
  { only: undefined, label: "All", test: () => true },
  { only: "problem", label: "Problem", test: hasProblem },
  { only: "silent", label: "Silent", test: isSilent },
  { only: "well", label: "Well", test: isWell },
];

const notesOf = (peer) => [
  problemsOf(peer).map((problem) => element("div.bad", prose(problem))),
  isSilent(peer) && peer.problem && element("div.faint", prose(peer.problem)),
];

const columnsAt = (now) => [
  {
    heading: "Peer", kind: "name",
    cell: (peer) => [
      link(hrefWith({ peer: peer.name }), peer.name, `opens.dot.${toneOf(peer)}`),
      peer.node_name && peer.node_name !== peer.name && element("small", ` ${peer.node_name}`),
    ],
  },
  { heading: "Link", kind: "link", cell: (peer) => element(`span.${peer.connected ? "faint" : "warn"}`, linkOf(peer, now)) },
  {
    heading: "We lack", kind: "number", hint: "Events that the peer has and this node lacks",
    cell: (peer) => amount(peer.behind), size: (peer) => peer.behind ?? 0,
  },
  {
    heading: "It lacks", kind: "number", hint: "Events that this node has and the peer lacks",
    cell: (peer) => amount(itLacks(peer)), size: (peer) => itLacks(peer) ?? 0,
  },
  { heading: "In", kind: "number.minor", cell: (peer) => size(peer.bytes_received), size: (peer) => peer.bytes_received },
  { heading: "Out", kind: "number.minor", cell: (peer) => size(peer.bytes_sent), size: (peer) => peer.bytes_sent },
  { heading: "Note", kind: "prose", cell: notesOf },
];

export function showPeers(view, { status: { peers }, now }) {
  const chosen = KINDS.find(({ only }) => only === view.only) ?? KINDS[0];
  showSearch("peer-search", view);
  render("peer-kinds", KINDS.map((kind) =>
    element("a", { href: hrefWith({ only: kind.only, rows: null }), "aria-current": kind === chosen ? "true" : null },
      kind.label, element("small", count(peers.filter(kind.test).length)))));
  const wordsOf = (peer) => [peer.name, peer.node_name, peer.problem, peer.their_problems];
  render("peers", peers.length
    ? listing(columnsAt(now), search(peers.filter(chosen.test), view, wordsOf), view)
    : empty(prose("No peers are listed. See `tidelog invite add`.")));
}

export function showPeer(name, report) {
  if (!showDialog("peer", name && report)) return;
  const peer = report.status.peers.find((peer) => peer.name === name);
  render("peer-title", element(`span.${peer ? `dot.${toneOf(peer)}` : ""}`, name));
  if (!peer) return render("peer", empty("No peer has this name."));
  const events = (number) => (number == null ? "not known" : counted(number, "event"));
  render("peer",
    element("div.notes", notesOf(peer)),
    facts([
      ["Link", linkOf(peer, report.now)],
      ["Last seen", peer.last_seen && dateAndTime(peer.last_seen)],
      ["Node name", peer.node_name],
      ["We lack", events(peer.behind)],
      ["It lacks", events(itLacks(peer))],
      ["It lacks for good", Object.entries(peer.holes).map(([channel, lost]) => element("div", `${events(lost)} of ${channel}`))],
      ["In", size(peer.bytes_received)],
      ["Out", size(peer.bytes_sent)],
      ["Budget left", peer.budget_left_bytes != null && size(peer.budget_left_bytes)],
    ]),
    element("p.rest", link(hrefOf("channels", { search: name }), "Channels with its name", "button")));
}
