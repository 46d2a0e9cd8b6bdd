// Reading the text of /metrics.

const SAMPLE = /^(\w+)(?:\{(.*)\})? (\S+)$/s;
const LABEL = /(\w+)="((?:[^"\\]|\\.)*)"/gs;

const unescaped = (text) => text.replace(/\\(.)/gs, (_, next) => (next === "n" ? "\n" : next));

/** Each sample whose name is `wanted`, by a text that names its series. */
export function samplesIn(text, wanted) {
  const samples = new Map();
  for (const line of text.split("\n")) {
    const [, name, labels = "", value] = SAMPLE.exec(line) ?? [];
    if (!wanted.has(name)) continue;
    const pairs = [...labels.matchAll(LABEL)].map(([, label, each]) => [label, unescaped(each)]);
    samples.set(name + labels, { name, labels: Object.fromEntries(pairs), value: Number(value) });
  }
  return samples;
}

/** What each counter has gained. One that fell has started again from nothing. */
export function gains(before, now) {
  return [...now].map(([series, sample]) => {
    const gain = sample.value - (before.get(series)?.value ?? 0);
    return { ...sample, value: gain < 0 ? sample.value : gain };
  });
}

/** From a histogram's cumulative samples to the count in each bucket alone, in rising order. */
export function bucketsOf(samples) {
  const upTo = new Map();
  for (const { labels, value } of samples) {
    const bound = labels.le === "+Inf" ? Infinity : Number(labels.le);
    upTo.set(bound, (upTo.get(bound) ?? 0) + value);
  }
  const bounds = [...upTo.keys()].sort((a, b) => a - b);
  return bounds.map((high, at) => ({
    low: bounds[at - 1] ?? 0,
    high,
    count: upTo.get(high) - (upTo.get(bounds[at - 1]) ?? 0),
  }));
}

/** Estimated as Prometheus does: values are taken to be spread evenly within a bucket. */
export function quantile(buckets, share) {
  let rank = share * buckets.reduce((sum, { count }) => sum + count, 0);
  for (const { low, high, count } of buckets) {
    const width = high === Infinity ? 0 : high - low;
    if (count && rank <= count) return low + (width * rank) / count;
    rank -= count;
  }
  return NaN;
}
