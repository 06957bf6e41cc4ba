// One event in full.

import { showDialog } from "./dialog.js";
import { byId, element, facts, link, render } from "./dom.js";
import { dateAndTime, indented, size, ZONE } from "./format.js";
import { poll, Task } from "./polling.js";
import { getText } from "./service.js";
import { empty } from "./table.js";
import { hrefOf } from "./view.js";

const RETRY_MS = 1000;
// Attributes are scalars and come first, so this is found nowhere before the data.
const DATA_MEMBER = ',"data":';

const fetching = new Task();
let json = null;

export function setUpEvent() {
  // A page that was not served securely may not write to the clipboard.
  byId("copy").addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(json);
      render("copy", "Copied");
    } catch {
      render("event", element("p.faint", "This browser will not copy for the page. The event is selected."), element("pre", json));
      getSelection().selectAllChildren(byId("event").lastChild);
    }
  });
}

export function showEvent(cursor) {
  if (!showDialog("event", cursor)) return fetching.stop();
  fetching.want(cursor, (signal) => {
    byId("copy").hidden = true;
    render("copy", "Copy JSON");
    render("event", empty("Loading…"));
    poll(RETRY_MS, signal, async () => {
      json = await getText("console-event.json", { cursor }, signal);
      render("event", partsOf(json));
      byId("copy").hidden = false;
      return true;
    }, (error) => {
      render("event", element("p.refusal", error.message));
      return !error.retryable;
    });
  });
}

function partsOf(json) {
  const { data, data_base64, specversion, time, channel, type, subject, ...others } = JSON.parse(json);
  const narrowed = (text, filter) => text && link(hrefOf("events", { channel, ...filter }), text);
  const [heading, text] =
    data_base64 != null ? [`${size(atob(data_base64).length)} of bytes, in Base64`, data_base64]
    : typeof data === "string" ? ["text", data]
    : ["JSON", indented(json.slice(json.indexOf(DATA_MEMBER) + DATA_MEMBER.length, json.lastIndexOf("}")))];
  return [
    facts([
      ["time", [time, element("div.faint", `${dateAndTime(time)} in ${ZONE}`)]],
      ["channel", narrowed(channel, {})],
      ["type", narrowed(type, { type })],
      ["subject", narrowed(subject, { subject })],
      ...Object.entries(others).map(([name, value]) => [name, String(value) || '""']),
    ]),
    element("h3", "Data ", element("small", heading)),
    element("pre", text),
  ];
}
