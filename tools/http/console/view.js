// What is on screen, kept in the URL's fragment: `#PAGE?FIELD=VALUE`. The token is never there.

export const PAGES = ["overview", "peers", "channels", "events", "consumers"];

export function currentView() {
  const [, page, query] = /^#?([^?]*)\??(.*)$/s.exec(location.hash);
  return { ...Object.fromEntries(new URLSearchParams(query)), page: PAGES.includes(page) ? page : PAGES[0] };
}

export const queryOf = (fields) =>
  String(new URLSearchParams(Object.entries(fields).filter(([, value]) => value != null && value !== "")));

export function hrefOf(page, fields = {}) {
  const query = queryOf(fields);
  return `#${page}${query && "?"}${query}`;
}

export function hrefWith(changes) {
  const { page, ...fields } = currentView();
  return hrefOf(page, { ...fields, ...changes });
}

// Unlike following a link, this leaves no step for the Back button.
export function amendView(changes) {
  history.replaceState(null, "", hrefWith(changes));
  dispatchEvent(new Event("hashchange"));
}
