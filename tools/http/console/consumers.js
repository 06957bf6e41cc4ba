// The list of named consumers, with those in trouble first and then those that lag most.

import { element, link, prose, render } from "./dom.js";
import { amount, byName, empty, listing, search, showSearch } from "./table.js";
import { hrefOf } from "./view.js";

export const RISKS = {
  near: { tone: "warn", text: "retention will soon remove events that this consumer has not read" },
  overtaken: { tone: "bad", text: "events that this consumer had not read are gone. See `tidelog consumer reset`" },
};
const TONES = ["bad", "warn", "good"];

const COLUMNS = [
  { heading: "Consumer", kind: "name", cell: ({ name, tone }) => element(`b.dot.${tone}`, name) },
  {
    heading: "Reads", kind: "reads",
    cell: ({ channel, types, subject }) =>
      [link(hrefOf("events", { channel }), channel), [...types, subject].filter(Boolean).map((part) => ` · ${part}`)],
  },
  { heading: "Lag", kind: "number", hint: "Events that it has not read", cell: ({ lag }) => amount(lag) },
  { heading: "Note", kind: "prose", cell: ({ note, tone }) => note && element(`span.${tone}`, prose(note)) },
];

export function showConsumers(view, { status, consumers }) {
  const risks = new Map(status.consumers_at_risk.map(({ name, state }) => [name, RISKS[state]]));
  const rows = consumers.map((consumer) => {
    const { tone, text } = consumer.problem ? { tone: "bad", text: consumer.problem } : risks.get(consumer.name) ?? { tone: "good" };
    return { ...consumer, tone, note: text };
  });
  rows.sort((one, other) => TONES.indexOf(one.tone) - TONES.indexOf(other.tone) || other.lag - one.lag || byName(one, other));
  showSearch("consumer-search", view);
  render("consumers", rows.length
    ? listing(COLUMNS, search(rows, view, (row) => [row.name, row.channel, row.types, row.subject]), view)
    : empty("There are no named consumers."));
}
