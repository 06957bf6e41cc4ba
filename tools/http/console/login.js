// Asks for the token, and says what is wrong with one.

import { byId, render } from "./dom.js";
import { access, hasToken, setToken, strayCharacter } from "./service.js";

export const isLocked = () => !byId("login").hidden;

export function setUpLogin(onChange) {
  access.addEventListener("refused", () => {
    render("login-note", hasToken() && "That token is wrong. Copy it from the file again.");
    setToken("");
    byId("login").hidden = false;
    onChange();
    byId("token").select();
  });

  byId("login").addEventListener("submit", (event) => {
    event.preventDefault();
    const token = byId("token").value.trim();
    const stray = strayCharacter(token);
    if (stray) {
      const code = stray.codePointAt(0).toString(16).toUpperCase().padStart(4, "0");
      render("login-note", `A token is plain ASCII, and this one has ${stray} (U+${code}). Copy it from the file again.`);
      byId("token").select();
      return;
    }
    setToken(token);
    byId("token").value = "";
    byId("login").hidden = true;
    onChange();
  });

  // Loading the page again also drops whatever was read with the token.
  byId("lock").addEventListener("click", () => {
    setToken("");
    location.reload();
  });
}
