// Numbers, sizes and times as people read and write them. Times are in the browser's zone.

const SECONDS = { w: 604800, d: 86400, h: 3600, m: 60, s: 1 };
const NUMBERS = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

export const ZONE = Intl.DateTimeFormat().resolvedOptions().timeZone;

export const count = (number) => (number == null ? "–" : NUMBERS.format(number));
export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export function size(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  const amount = bytes / 1024 ** power;
  return `${amount < 100 ? Number(amount.toPrecision(3)) : count(amount)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

// A limit is shown as whoever chose it would write it, such as 500 MB or 64 MiB.
export function exactSize(bytes) {
  const units = { TiB: 2 ** 40, TB: 1e12, GiB: 2 ** 30, GB: 1e9, MiB: 2 ** 20, MB: 1e6, KiB: 1024, kB: 1e3, B: 1 };
  const [unit, each] = Object.entries(units).find(([, each]) => bytes % each === 0);
  return `${count(bytes / each)} ${unit}`;
}

export function duration(seconds, digits = 1) {
  const unit = [..."dhm"].find((unit) => seconds >= SECONDS[unit]) ?? "s";
  return `${Number((seconds / SECONDS[unit]).toFixed(digits))}${unit}`;
}

export const age = (time, now) => duration(Math.max(0, new Date(now) - new Date(time)) / 1000, 0);

export function dateAndTime(time) {
  const date = new Date(time);
  if (Number.isNaN(date.getTime())) return time ?? "";
  const shifted = new Date(date - date.getTimezoneOffset() * 60000);
  return shifted.toISOString().slice(0, 19).replace("T", " ");
}

// An age becomes a fixed time, so that a link keeps its meaning. What makes no sense is returned as
// it is, for the service to say what is wrong with it.
export function parseMoment(text) {
  const [, amount, unit] = /^(\d+\.?\d*) *([wdhms])(?: ago)?$/.exec(text) ?? [];
  const [, day, time, zone] = /^(\d{4}-\d\d-\d\d)(?:[ T](\d\d:\d\d(?::[\d.]+)?) ?(Z|[+-]\d\d:\d\d)?)?$/.exec(text) ?? [];
  const date = new Date(unit ? Date.now() - amount * SECONDS[unit] * 1000 : day && `${day}T${time ?? "00:00"}${zone ?? ""}`);
  return Number.isNaN(date.getTime()) ? text : date.toISOString().replace(".000", "");
}

// JSON is indented without being parsed, which would round long numbers and reorder keys.
export function indented(json) {
  let depth = 0;
  const newLine = () => `\n${"  ".repeat(Math.min(depth, 16))}`;
  return json.replace(/"[^"\\]*(?:\\.[^"\\]*)*"|\{\s*\}|\[\s*\]|[{}[\],:]|\s+/g, (token) => {
    if (token === "{" || token === "[") return depth++, token + newLine();
    if (token === "}" || token === "]") return depth--, newLine() + token;
    if (token === ",") return `,${newLine()}`;
    return token === ":" ? ": " : token.trim();
  });
}
