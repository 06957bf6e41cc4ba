// Whatever comes from the node enters the page through textContent, so it stays text.

const REFRESH_MS = 1000;
// The node lists all of its channels for each refresh, so with many of them it is asked less often.
const REFRESH_MS_PER_CHANNEL = 0.1;
const PLOT_POINTS = 120;
const TAIL_ROWS = 50;

const $ = (id) => document.getElementById(id);
const sleep = (ms) => new Promise((wake) => setTimeout(wake, ms));
const count = (n) => (n == null ? "–" : Math.round(n).toLocaleString("en"));
const clock = (time) => (time ? new Date(time).toLocaleTimeString([], { hour12: false }) : "–");

function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${Number((bytes / 1024 ** power).toPrecision(3))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text ?? "", className });
}

// A column is [heading, text of a row, class or class of a row].
function fill(id, rows, columns, whenEmpty) {
  const line = (cells) => {
    const row = document.createElement("tr");
    row.append(...cells);
    return row;
  };
  const cell = (row, [, text, kind]) => element("td", text(row), kind?.call ? kind(row) : kind);
  const headings = columns.map(([name, , kind]) => element("th", name, kind === "number" ? kind : ""));
  const lines = [line(headings), ...rows.map((row) => line(columns.map((c) => cell(row, c))))];
  const empty = whenEmpty ? [line([element("td", whenEmpty, "empty")])] : [];
  $(id).replaceChildren(...(rows.length ? lines : empty));
}

// Numbers keep the digits that they were written with, where the browser can tell.
const exact = (key, value, context) =>
  typeof value === "number" && context?.source ? JSON.rawJSON(context.source) : value;

async function get(path, signal, reviver) {
  const token = sessionStorage.getItem("token");
  const reply = await fetch(path, { signal, headers: token ? { Authorization: `Bearer ${token}` } : {} });
  $("login").hidden = reply.status !== 401;
  const body = JSON.parse(await reply.text(), reviver);
  if (!reply.ok) throw Object.assign(new Error(body.message), body);
  return body;
}

function showVerdict(verdict, problems, isStale) {
  $("verdict").textContent = verdict;
  $("verdict").className = `badge ${problems.length ? "bad" : "good"}`;
  $("problems").replaceChildren(...problems.map((problem) => element("li", problem)));
  document.body.classList.toggle("stale", isStale);
}

function showStatus(status, consumers, channelCount) {
  showVerdict(status.healthy ? "healthy" : "unhealthy", status.problems, false);
  $("name").textContent = status.name;
  document.title = `${status.name} · tidelog`;
  $("facts").textContent = [
    `version ${status.version}`,
    status.address && `listens on ${status.address}`,
    status.journal_bytes != null && `${size(status.journal_bytes)} stored, ${size(status.disk_free_bytes)} free`,
  ].filter(Boolean).join(" · ");
  fill("actors", Object.entries(status.actors), [
    ["actor", ([role]) => role],
    ["state", ([, a]) => a.state, ([, a]) => (a.state === "running" ? "good" : "bad")],
    ["restarts", ([, a]) => count(a.restarts), "number"],
    ["memory", ([, a]) => size(a.rss_bytes), "number"],
  ]);
  fill("peers", status.peers, [
    ["peer", (p) => p.name],
    ["link", (p) => (p.connected ? "connected" : "away"), (p) => (p.connected ? "good" : "bad")],
    ["behind", (p) => count(p.behind), "number"],
    ["unsent", (p) => count(p.unsent), "number"],
    ["note", (p) => note(p), "prose"],
  ], "No peers are listed.");
  fill("holes", status.holes.slice(0, 10), [
    ["hole in", (h) => h.channel, "bad"],
    ["origin", (h) => h.origin],
    ["events missing", (h) => count(h.events), "number"],
  ]);
  const unlisted = channelCount - status.channels.length;
  fill("channels", [...status.channels, ...(unlisted ? [{ name: `and ${count(unlisted)} more` }] : [])], [
    ["channel", (c) => c.name],
    ["events", (c) => count(c.events), "number"],
  ], "Nothing has been published yet.");
  fill("consumers", consumers, [
    ["consumer", (c) => c.name],
    ["reads", (c) => [c.channel, ...c.types, c.subject].filter(Boolean).join(" · ")],
    ["lag", (c) => c.problem ?? count(c.lag), "number"],
  ], "No named consumers.");
}

function note(peer) {
  const seen = !peer.connected && peer.last_seen && `last seen ${new Date(peer.last_seen).toLocaleString()}`;
  return [peer.problem, seen].filter(Boolean).join("; ");
}

const rates = { published: [], backfilled: [] };
let sample = null;

function plot(counters) {
  const before = sample;
  sample = counters && { ...counters, at: performance.now() };
  for (const [name, points] of Object.entries(rates)) {
    // A new broker counts from zero.
    const events = before && sample ? Math.max(0, sample[name] - before[name]) : 0;
    if (before || points.length) points.push(events && (1000 * events) / (sample.at - before.at));
    if (points.length > PLOT_POINTS) points.shift();
  }
  const peak = Math.max(1, ...rates.published, ...rates.backfilled);
  for (const [name, points] of Object.entries(rates)) {
    const place = (rate, n) => `${PLOT_POINTS - points.length + n},${100 - (100 * rate) / peak}`;
    $(name).setAttribute("points", points.map(place).join(" "));
  }
  $("peak").textContent = count(peak);
  $("rates").textContent = `${count((rates.published.at(-1) ?? 0) + (rates.backfilled.at(-1) ?? 0))} events/s`;
}

async function watch() {
  for (let channels = 0; ; await sleep(REFRESH_MS + channels * REFRESH_MS_PER_CHANNEL)) {
    try {
      const { status, consumers, audit, channel_count } = await get("console.json", AbortSignal.timeout(10000));
      channels = channel_count;
      if (status) showStatus(status, consumers, channels);
      else showVerdict("node down", ["The node is down: it is not running, or does not answer."], true);
      plot(status?.counters);
      fill("audit", audit.reverse(), [
        ["time", (record) => clock(record.time)],
        ["kind", (record) => record.kind],
        ["what happened", (record) => record.message, "prose"],
      ], "Nothing has been recorded.");
    } catch (error) {
      if (!$("login").hidden) showVerdict("locked", ["This console needs the service's token."], true);
      else showVerdict("no connection", [`The HTTP service does not answer: ${error.message}`], true);
    }
  }
}

function showTail(events) {
  fill("tail", events, [
    ["time", (e) => clock(e.time)],
    ["channel", (e) => e.channel],
    ["type", (e) => e.type],
    ["subject", (e) => e.subject],
    ["origin", (e) => e.origin],
    ["data", (e) => ("data" in e ? JSON.stringify(e.data) : `base64 ${e.data_base64}`).slice(0, 500), "data"],
  ], "No event matches yet.");
}

let tailing = null;

async function tail() {
  tailing?.abort();
  const { signal } = (tailing = new AbortController());
  const { channel, ...filter } = Object.fromEntries([...new FormData($("filter"))].filter(([, v]) => v));
  let events = [];
  let after = null;
  $("pause").textContent = "Pause";
  while (!signal.aborted) {
    try {
      const start = after ? { after, timeout: "20s" } : { last: TAIL_ROWS };
      const query = new URLSearchParams({ ...filter, ...start, limit: TAIL_ROWS });
      const page = await get(`channels/${encodeURIComponent(channel)}?${query}`, signal, exact);
      events = [...page.events.reverse(), ...(after ? events : [])].slice(0, TAIL_ROWS);
      showTail(events);
      // When more comes than anyone could read, skip to the newest.
      after = page.truncated && after && page.events.length === TAIL_ROWS ? null : page.cursor;
      $("tail-note").textContent = "";
      await sleep(250);
    } catch (error) {
      if (!signal.aborted) $("tail-note").textContent = error.message;
      after = null;
      await sleep(REFRESH_MS);
    }
  }
}

$("filter").onsubmit = (event) => {
  event.preventDefault();
  tail();
};
$("pause").onclick = () => {
  if (tailing.signal.aborted) return tail();
  tailing.abort();
  $("pause").textContent = "Resume";
};
$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("token", event.target.token.value.trim());
};
watch();
tail();
