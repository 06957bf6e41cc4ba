// A peer or an event, opened over the page. It is open while the view has a field of its name.

import { byId } from "./dom.js";
import { amendView } from "./view.js";

export function showDialog(field, isWanted) {
  const dialog = byId(`${field}-dialog`);
  if (isWanted && !dialog.open) dialog.showModal();
  if (!isWanted) dialog.close();
  return dialog.open;
}

export function setUpDialogs() {
  for (const field of ["peer", "event"]) {
    const dialog = byId(`${field}-dialog`);
    // Its own "close" comes late, and also when the page shuts it in order to ask for the token.
    const dismiss = (event) => {
      event.preventDefault();
      amendView({ [field]: null });
    };
    dialog.addEventListener("submit", dismiss);
    dialog.addEventListener("cancel", dismiss);
    dialog.addEventListener("mousedown", (event) => event.target === dialog && dismiss(event));
  }
}
