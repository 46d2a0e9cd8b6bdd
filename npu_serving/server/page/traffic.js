// The live plots, of the whole server or of one model.

import { byId, html, offer, show } from "./dom.js";
import { amount, duration, whole } from "./format.js";
import { METRICS } from "./history.js";
import { barPlot, linePlot } from "./plot.js";
import { quantile } from "./prometheus.js";

export const RECENT_SECONDS = 5;
const BATCHES_SECONDS = 60;
const QUANTILES = [
  { name: "p50", share: 0.5, ink: "first" },
  { name: "p90", share: 0.9, ink: "second" },
  { name: "p99", share: 0.99, ink: "third" },
];

export function showTraffic(status, history) {
  const names = [...new Set(status.models.map(({ name }) => name))];
  offer(byId("scope"), [["", "Whole server"], ...names.map((name) => [name, name])]);
  const model = byId("scope").value;
  const labels = model ? { model } : {};
  // First, since it changes the others' widths.
  byId("tokens").hidden = !status.models.some(
    ({ name, generation }) => generation && (!model || name === model),
  );
  showThroughput(history, labels);
  // A pipeline times its whole requests, under a version of that name.
  showLatency(history, status.pipeline && !model ? { version: "pipeline" } : labels);
  showBatches(history, labels);
  if (!byId("tokens").hidden) showTokens(history, labels);
}

function showFigure(id, { title, headline, unit, legend = [], spell, draw }) {
  const figure = byId(id);
  const { paddingLeft, paddingRight } = getComputedStyle(figure);
  const width = figure.clientWidth - parseFloat(paddingLeft) - parseFloat(paddingRight);
  const caption = html(
    "figcaption",
    {},
    html("h3", {}, title),
    html("p", { class: "headline" }, html("strong", {}, headline), unit),
    html("p", { class: "legend" }, legend),
  );
  show(figure, caption, draw({ width: Math.max(width, 120), title: `${title} plot`, spell }));
}

const entry = (ink, text) => html("span", { class: ink }, text);

function showThroughput(history, labels) {
  const kinds = labels.model
    ? [["requests", "first"]]
    : [["answered", "first"], ["failed", "failed"]];
  const lines = kinds.map(([name, ink]) => {
    const read = (span) => span.rate(METRICS[name], labels);
    const now = amount(read(history.latest(RECENT_SECONDS)));
    return { name, ink, now, points: history.series(read), filled: true };
  });
  // Failures that are all zero would only paint the axis red.
  const drawn = lines.filter(({ points }, at) => !at || points.some(({ value }) => value));
  showFigure("throughput", {
    title: "Throughput",
    headline: lines[0].now,
    unit: "requests/s",
    legend: lines.map(({ name, ink, now }) => entry(ink, `${name} ${now}`)),
    spell: amount,
    draw: (look) => linePlot(look, drawn),
  });
}

function showLatency(history, labels) {
  const lines = QUANTILES.map(({ name, share, ink }) => {
    const read = (span) => quantile(span.buckets(METRICS.latency, labels), share);
    const now = duration(read(history.latest(RECENT_SECONDS)));
    return { name, ink, now, points: history.series(read) };
  });
  showFigure("latency", {
    title: "Latency",
    headline: lines[0].now,
    unit: "median",
    legend: lines.map(({ name, ink, now }, at) => entry(ink, at ? `${name} ${now}` : name)),
    spell: duration,
    draw: (look) => linePlot(look, lines.toReversed()),
  });
}

function showBatches(history, labels) {
  const span = history.latest(BATCHES_SECONDS);
  const batches = span.total(METRICS.batches, labels);
  const buckets = span.buckets(METRICS.sizes, labels);
  const shown = Math.max(buckets.findLastIndex(({ count }) => count) + 1, 5);
  const bars = buckets.slice(0, shown).map(({ low, high, count }) => {
    const name = high === Infinity ? `>${low}` : high - low > 1 ? `≤${high}` : `${high}`;
    return { name, value: count / batches || 0, detail: `Batches of ${name}: ${whole(count)}` };
  });
  showFigure("batches", {
    title: "Batch size",
    headline: amount(span.total(METRICS.rows, labels) / batches),
    unit: "rows on average",
    legend: `Batches in the last ${Math.round(span.seconds)} s: ${whole(batches)}`,
    spell: (share) => `${amount(share * 100)}%`,
    draw: (look) => barPlot(look, bars),
  });
}

function showTokens(history, labels) {
  const read = (span) => span.rate(METRICS.tokens, labels);
  showFigure("tokens", {
    title: "Generation",
    headline: amount(read(history.latest(RECENT_SECONDS))),
    unit: "tokens/s",
    spell: amount,
    draw: (look) => linePlot(look, [{ ink: "first", points: history.series(read), filled: true }]),
  });
}
