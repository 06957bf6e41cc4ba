// Work that is repeated while some part of the page wants it.

const HIDDEN_MS = 15000;
// However large the node or thin the link, we rest this many times as long as an answer took.
const REST = 4;
const LONGEST_REST_MS = 30000;

// One piece of work at a time. Its signal is aborted when other work, or none, is wanted.
export class Task {
  #key = null;
  #running = null;

  want(key, work) {
    if (key === this.#key) return;
    this.stop();
    this.#key = key;
    this.#running = new AbortController();
    work(this.#running.signal);
  }

  stop() {
    this.#running?.abort();
    this.#key = this.#running = null;
  }
}

// Repeats `step` until it returns true. `onError` may return true as well.
export async function poll(intervalMs, signal, step, onError) {
  while (!signal.aborted) {
    const began = performance.now();
    try {
      if (await step()) return;
    } catch (error) {
      if (signal.aborted || onError(error)) return;
    }
    const restMs = Math.min(REST * (performance.now() - began), LONGEST_REST_MS);
    await rest(Math.max(document.hidden ? HIDDEN_MS : intervalMs, restMs));
  }
}

// A tab that comes back into view is brought up to date at once.
function rest(ms) {
  return new Promise((resolve) => {
    const wake = () => {
      clearTimeout(timer);
      document.removeEventListener("visibilitychange", wake);
      resolve();
    };
    const timer = setTimeout(wake, ms);
    document.addEventListener("visibilitychange", wake);
  });
}
