// Keeps the node's report fresh, and shows the page that the URL names.

import { showChannel, showChannels, watchChannels } from "./channels.js";
import { showConsumers } from "./consumers.js";
import { setUpDialogs } from "./dialog.js";
import { byId, element, render } from "./dom.js";
import { setUpEvent, showEvent } from "./event.js";
import { setUpEvents, watchEvents } from "./events.js";
import { troubleFirst } from "./fleet.js";
import { showHeader } from "./header.js";
import { isLocked, setUpLogin } from "./login.js";
import { showOverview } from "./overview.js";
import { showPeer, showPeers } from "./peers.js";
import { poll, Task } from "./polling.js";
import { get } from "./service.js";
import { setUpTables } from "./table.js";
import { noteCounters } from "./throughput.js";
import { currentView, PAGES } from "./view.js";

const REFRESH_MS = 2000;
const NODE_DOWN = { verdict: "node down", message: "The node is down: it is not running, or does not answer." };

// `report` is the last one that the node was up for. The audit can be read while it is down.
const known = { report: null, audit: [], outage: null };
const reporting = new Task();
let shownPage = null;

function watchNode(signal) {
  poll(REFRESH_MS, signal, async () => {
    const report = await get("console.json", {}, signal);
    if (report.status) report.status.peers = troubleFirst(report.status.peers);
    Object.assign(known, { audit: report.audit }, report.status ? { report, outage: null } : { outage: NODE_DOWN });
    noteCounters(report.status?.counters, report.now);
    show();
  }, (error) => {
    known.outage = { verdict: "no connection", message: error.message };
    show();
  });
}

function show() {
  const { report, audit, outage } = known;
  if (isLocked()) reporting.stop();
  else reporting.want("node", watchNode);
  const isOpen = !isLocked() && Boolean(report || outage);
  const view = isOpen ? currentView() : {};
  showHeader(currentView(), known, isLocked());
  document.querySelector("main").hidden = !isOpen;
  document.body.classList.toggle("stale", Boolean(outage));
  for (const page of PAGES) byId(`${page}-page`).hidden = page !== view.page;
  if (view.page !== shownPage) scrollTo(0, 0);
  shownPage = view.page;

  const channel = view.page === "events" && !view.channel?.includes("*") && view.channel;
  watchChannels(view.page === "channels" || channel, show);
  showChannel(channel);
  showEvent(view.event);
  showPeer(view.peer, report);
  watchEvents(view.page === "events" && view);
  if (view.page === "overview") showOverview(view, report, audit);
  if (view.page === "channels") showChannels(view);
  if (!report) return;
  if (view.page === "peers") showPeers(view, report);
  if (view.page === "consumers") showConsumers(view, report);
  if (view.page === "events") {
    render("channel-names", report.status.channels.map(({ name }) => element("option", { key: name, value: name })));
  }
}

setUpLogin(show);
setUpTables();
setUpDialogs();
setUpEvents();
setUpEvent();
addEventListener("hashchange", show);
show();
