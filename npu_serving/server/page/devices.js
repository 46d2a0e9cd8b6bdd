// A tile for each card, and for each other device in use.

import { badge, byId, html, remark, show, svg } from "./dom.js";
import { memoryInUse, whole } from "./format.js";

const TONE_OF_STATE = { up: "good", starting: "warn", down: "bad" };
const TONE_OF_HEALTH = { OK: "good", Warning: "warn", Alarm: "bad", Critical: "bad" };
const NEARLY_FULL = 0.9;

export function showDevices({ devices, models }) {
  const none = html("p", { class: "faint" }, "No device is in use.");
  show(byId("devices"), devices.length ? devices.map((each) => tile(each, models)) : none);
}

function tile(device, models) {
  const { state, health, fault, errors } = device;
  const here = models.filter(({ devices }) => devices.includes(device.device));
  const names = [...new Set(here.map(({ name }) => name))];
  return html(
    "article",
    { class: "panel device", "aria-label": device.device },
    html(
      "div",
      { class: "heading" },
      html("h3", {}, device.device),
      badge(state, TONE_OF_STATE[state] ?? "faint"),
    ),
    (device.name || health) && identity(device),
    memory(device),
    load(device),
    names.length > 0 && html("p", { class: "faint" }, `Runs ${listed(names)}`),
    errors > 0 && html("p", { class: "warn" }, `Faults so far: ${whole(errors)}`),
    fault && remark("Fault", fault, "bad"),
  );
}

function listed(names, most = 4) {
  const rest = names.length - most;
  return names.slice(0, most).join(", ") + (rest > 0 ? ` and ${rest} more` : "");
}

function identity({ name, health }) {
  const verdict = html("strong", { class: TONE_OF_HEALTH[health] ?? "faint" }, health);
  const separator = name && health && " · ";
  return html("p", { class: "faint" }, name, separator, health && ["health ", verdict]);
}

function memory({ memory_used_mb: used, memory_total_mb: total }) {
  if (used == null || !total) return null;
  const text = memoryInUse(used, total);
  return gauge("Memory", text, used / total, used / total > NEARLY_FULL ? "warn" : "");
}

const load = ({ aicore_percent: percent }) =>
  percent == null ? null : gauge("AI Cores", `${percent}%`, percent / 100, "");

function gauge(name, text, share, tone) {
  const bar = svg("rect", { width: `${share * 100}%`, height: "100%" });
  return html(
    "div",
    { class: "gauge" },
    html("span", { class: "faint" }, name),
    html("span", {}, text),
    svg("svg", { class: tone, "aria-hidden": true }, bar),
  );
}
