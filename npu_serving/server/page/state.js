// The server's state in a word, and a plain notice when it is not serving.

import { badge, byId, html, show } from "./dom.js";

const PHASES = {
  loading: ["loading", "warn", "The server is still loading. A first compile can take minutes."],
  stopping: ["stopping", "warn", "The server is stopping, once it has answered what it accepted."],
  serving: ["not ready", "bad", "The server is not ready: a model or an op below cannot run."],
};

function showState(word, tone, notice) {
  document.title = `npu-serving: ${word}`;
  show(byId("phase"), badge(word, tone));
  show(byId("notice"), notice && html("p", { class: `notice ${tone}` }, notice));
}

export function showAnswering({ version, ready, phase }) {
  show(byId("version"), version);
  byId("reports").hidden = false;
  byId("reports").classList.remove("stale");
  showState(...(ready ? ["ready", "good"] : PHASES[phase]));
}

export function showUnreachable(why, lastHeard) {
  const age = lastHeard ? ` What is below dates from ${lastHeard.toLocaleTimeString()}.` : "";
  byId("reports").classList.add("stale");
  showState("unreachable", "bad", `The server ${why}. The page keeps trying.${age}`);
}

export function showPaused() {
  showState("paused", "faint");
}

export function showLocked() {
  byId("reports").hidden = true;
  showState("needs a key", "warn");
}
