// Fetches stretches of the journal, and joins them. A stretch has every match within its ends.

import { get } from "./service.js";

const ROWS = 50;
const LIVE_ROWS = 150;
const THE_END = Number.MAX_SAFE_INTEGER;

// A long search comes back in parts, and `onProgress` hears of each that is not the last.
export async function fetchStretch(query, signal, onProgress = () => {}) {
  const isForwards = query.after != null && query.until == null && !query.time;
  let found = await get("console-events.json", query, signal);
  while (found.more === null && found.events.length < ROWS) {
    onProgress(found);
    const rest = isForwards ? { after: found.until } : { until: found.after, time: null };
    const part = await get("console-events.json", { ...query, ...rest, rows: ROWS - found.events.length }, signal);
    const [older, newer] = isForwards ? [found, part] : [part, found];
    found = { events: [...older.events, ...newer.events], after: older.after, until: newer.until, more: part.more };
  }
  return found;
}

// What the page lists: {rows, older, newer}. The newest row is first, and one that `isGap` stands
// for events that were passed over. `older` and `newer` are the places to go on from, or null.
export function pageOf({ events, after, until, more }, isForwards) {
  const hasMore = more !== false;
  return {
    rows: [...events].reverse(),
    older: (isForwards ? after > 0 : hasMore) ? after : null,
    newer: isForwards && !hasMore ? null : until,
  };
}

export async function withNews(page, filter, signal) {
  const news = await fetchStretch({ ...filter, after: page.newer, until: THE_END }, signal);
  // Only a restore makes a journal shorter, and then the rows are of another history.
  if (news.until < page.newer) return null;
  const gap = news.more === false ? [] : [{ isGap: true, seq: news.after }];
  const rows = [...news.events.reverse(), ...gap, ...page.rows];
  const older = rows.length > LIVE_ROWS ? rows[LIVE_ROWS].seq : page.older;
  return { rows: rows.slice(0, LIVE_ROWS), older, newer: news.until };
}
