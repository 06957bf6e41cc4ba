// The part that stays in view: the node's health, the count of the fleet, and the pages.

import { byId, element, link, render } from "./dom.js";
import { hasProblem, isSilent } from "./fleet.js";
import { count, dateAndTime } from "./format.js";
import { hasToken } from "./service.js";
import { hrefOf, PAGES } from "./view.js";

export function showHeader(view, { report, outage }, isLocked) {
  const status = isLocked ? null : report?.status;
  const [verdict, tone] = verdictOf(status, outage, isLocked);
  render("name", status?.name);
  render("verdict", verdict);
  byId("verdict").className = `badge ${tone}`;
  render("summary", status && !outage && summaryOf(status.peers));
  render("outage", !isLocked && outage && [outage.message, status && ` What follows is from ${dateAndTime(report.now)}.`]);
  render("tabs", !isLocked && PAGES.map((page) => tabOf(page, view, report)));
  byId("lock").hidden = !(status && hasToken());
  const news = tone === "good" ? byId("summary").textContent : verdict;
  document.title = [status?.name, news, "tidelog"].filter(Boolean).join(" · ");
}

function verdictOf(status, outage, isLocked) {
  if (isLocked) return ["locked", "warn"];
  if (outage) return [outage.verdict, "bad"];
  if (!status) return ["connecting", ""];
  return status.healthy ? ["node healthy", "good"] : ["node unhealthy", "bad"];
}

function summaryOf(peers) {
  const [silent, troubled] = [isSilent, hasProblem].map((test) => peers.filter(test).length);
  return peers.length > 0 && [
    link(hrefOf("peers", { only: "silent" }), `${count(silent)} of ${count(peers.length)} silent`, silent ? "warn" : "good"),
    ", ",
    link(hrefOf("peers", { only: "problem" }), `${count(troubled)} with a problem`, troubled ? "bad" : "good"),
  ];
}

function tabOf(page, view, report) {
  const total = { peers: report?.status.peers.length, channels: report?.channel_count, consumers: report?.consumers.length }[page];
  return element("a", { href: hrefOf(page), "aria-current": page === view.page ? "page" : null },
    page[0].toUpperCase() + page.slice(1), total > 0 && element("small", count(total)));
}
