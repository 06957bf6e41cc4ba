// What counts as trouble in a peer, and the order that puts it first.

import { age } from "./format.js";
import { byName } from "./table.js";

export const isSilent = (peer) => !peer.connected;

// The `problem` of a peer that is away only says why it is away.
export const problemsOf = (peer) => [
  ...(peer.connected && peer.problem ? [peer.problem] : []),
  ...peer.their_problems.map((problem) => `it ${peer.connected ? "says" : "last said"}: ${problem}`),
];

export const hasProblem = (peer) => problemsOf(peer).length > 0;
export const isWell = (peer) => !isSilent(peer) && !hasProblem(peer);
export const toneOf = (peer) => (hasProblem(peer) ? "bad" : isSilent(peer) ? "warn" : "good");
export const itLacks = (peer) => peer.unsent ?? peer.untaken;

export function linkOf(peer, now) {
  if (peer.connected) return "connected";
  return peer.last_seen ? `silent for ${age(peer.last_seen, now)}` : "never seen";
}

const rank = (peer) => 2 * !hasProblem(peer) + !isSilent(peer);
const silentSince = (peer) => (isSilent(peer) && peer.last_seen ? Date.parse(peer.last_seen) : 0);

// As in `tidelog status`: problems, then those that were never seen, then the longest silent.
export const troubleFirst = (peers) =>
  [...peers].sort((one, other) => rank(one) - rank(other) || silentSince(one) - silentSince(other) || byName(one, other));
