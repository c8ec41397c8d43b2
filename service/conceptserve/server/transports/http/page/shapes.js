// A concept's shape: a curve over a histogram of the data, bars for levels, or a pair's heat map.

import { bar, fill, fitAmounts, h, note, options, percent, plain, signed, svg } from "./dom.js";
import { className, titleOf } from "./wording.js";

const [WIDTH, LEFT, RIGHT] = [340, 52, 330]; // in the drawing's own units
const HISTOGRAM_BARS = 30;
const MOST_LEVELS = 30;

const ranges = (axis) => Math.max(axis.edges.length - 1, 0);
const steps = (count) => Array.from({ length: count }, (_, index) => index);
const short = (text) => (text.length > 10 ? `${text.slice(0, 9)}…` : text);
const edgeText = (axis, index) => axis.labels[index] ?? axis.edges[index].toLocaleString("en", { maximumSignificantDigits: 5 });
const text = (x, y, anchor, words) => svg("text", { x, y, "text-anchor": anchor }, words);
const drawing = (height, label, ...parts) =>
  svg("svg", { viewBox: `0 0 ${WIDTH} ${height}`, role: "img", "aria-label": label }, parts);

// `label` is the class whose score shows first, and `row` is an input to mark.
export function shapeView(model, shape, { label, row }) {
  const { scores, contributions, shares } = shape;
  const axes = shape.axes.map((axis) => ({ ...axis, title: titleOf(model, axis.column) }));
  const scoreName = (score) => score.replace(/(?<= of ).*/, (one) => className(model, one)); // "logit of quality 6"
  const body = h("div");
  const draw = (score) => {
    const values = shares.map((_, cell) => contributions[cell * scores.length + scores.indexOf(score)]);
    const [axis, other] = axes;
    fill(body, other ? heatMap(axes, values, shares) : [curve(axis, values, shares, row?.[axis.column]), levels(axis, values, shares)]);
  };
  const first = scores.find((score) => score === `logit of ${label}`) ?? scores[0];
  const select = h("select", { value: first, onchange: () => draw(select.value) }, options(scores, scoreName));
  draw(first);
  return h("div.shape", {}, scores.length > 1 ? h("label.control", {}, "Added to", select) : note(`Added to ${scoreName(first)}`), body);
}

function curve(axis, allValues, shares, marked) {
  const [{ edges }, count] = [axis, ranges(axis)];
  if (!count) return null;
  const values = allValues.slice(0, count);
  const [low, high] = [Math.min(0, ...values), Math.max(0, ...values)];
  const x = (edge) => LEFT + ((RIGHT - LEFT) * (edge - edges[0])) / (edges[count] - edges[0] || 1);
  const y = (value) => 112 - (104 * (value - low)) / (high - low || 1);
  const path = values.map((value, i) => `${i ? "V" : `M${LEFT} `}${y(value)}H${x(edges[i + 1])}`).join("");
  const bars = histogram(edges, shares.slice(0, count));
  const tallest = Math.max(...bars.map((one) => one.share)) || 1;
  const column = ({ from, to, share }) =>
    svg("rect.data", { x: x(from), width: 0.92 * (x(to) - x(from)), y: 146 - (26 * share) / tallest, height: (26 * share) / tallest });
  const middle = edges.findIndex((edge) => x(edge) > 0.42 * WIDTH);
  const at = typeof marked === "number" && !axis.levels.includes(String(marked)) && x(Math.min(Math.max(marked, edges[0]), edges[count]));
  return drawing(
    164,
    `A curve from ${plain(low)} to ${plain(high)} over ${axis.title}`,
    bars.map(column),
    svg("path.axis", { d: `M${LEFT} ${y(0)}H${RIGHT}` }),
    at && svg("path.marked", { d: `M${at} 4V146` }),
    svg("path.curve", { d: path }),
    [...new Set([low, high])].map((value) => text(LEFT - 5, y(value) + 4, "end", signed(value))),
    Math.min(y(0) - y(high), y(low) - y(0)) > 12 && text(LEFT - 5, y(0) + 4, "end", "0"),
    text(LEFT, 160, "start", edgeText(axis, 0)),
    middle > 0 && x(edges[middle]) < 0.75 * WIDTH && text(x(edges[middle]), 160, "middle", edgeText(axis, middle)),
    text(RIGHT, 160, "end", edgeText(axis, count)),
  );
}

// Many narrow ranges are gathered into bars of equal width.
function histogram(edges, shares) {
  if (shares.length <= HISTOGRAM_BARS) return shares.map((share, i) => ({ from: edges[i], to: edges[i + 1], share }));
  const width = (edges.at(-1) - edges[0]) / HISTOGRAM_BARS;
  const part = (i, end) => Math.min(Math.max((end - edges[i]) / (edges[i + 1] - edges[i]) || 0, 0), 1);
  const below = (end) => shares.reduce((sum, share, i) => sum + share * part(i, end), 0);
  return steps(HISTOGRAM_BARS).map((i) => {
    const from = edges[0] + i * width;
    return { from, to: from + width, share: below(from + width) - below(from) };
  });
}

function levels(axis, values, shares) {
  const all = axis.levels.map((name, i) => ({ name, value: values[ranges(axis) + i], share: shares[ranges(axis) + i] }));
  const common = new Set(all.toSorted((a, b) => b.share - a.share).slice(0, MOST_LEVELS));
  const largest = Math.max(...values.map(Math.abs)) || 1;
  const line = ({ name, value, share }) =>
    h(
      "li",
      {},
      h("span", {}, name, " ", h("span.value", {}, `(${percent(share)})`)),
      bar(0.5 + Math.min(value, 0) / largest / 2, Math.abs(value) / largest / 2, value < 0 ? "against" : "for"),
      h("span.amount", {}, signed(value)),
    );
  return [
    all.length > 0 && fitAmounts(h("ul.bars", {}, all.filter((one) => common.has(one)).map(line))),
    all.length > common.size && note(`Without ${all.length - common.size} rarer categories.`),
  ];
}

// Where each bin starts, from 0 to 1. A level is wider than a range, so that its name has room.
function cellEdges(axis) {
  const [count, wide] = [ranges(axis), Math.max(ranges(axis) / 6, 1)];
  const place = (i) => Math.min(i, count) + Math.max(i - count, 0) * wide;
  const bins = count + axis.levels.length;
  return steps(bins + 1).map((i) => place(i) / place(bins));
}

function ticks(axis, edges, most) {
  const count = ranges(axis);
  const picks = count ? new Set([0.1, 0.5, 0.85].map((share) => Math.round(share * count))) : [];
  const named = axis.levels.map((name, i) => [(edges[count + i] + edges[count + i + 1]) / 2, short(name)]);
  return [...[...picks].map((i) => [edges[i], edgeText(axis, i)]), ...named.filter((_, i) => i % Math.ceil(named.length / most) === 0)];
}

function heatMap(axes, values, shares) {
  const [across, up] = axes.map(cellEdges);
  const x = (share) => 64 + (RIGHT - 64) * share;
  const y = (share) => 176 - 172 * share;
  const [largest, densest] = [values.map(Math.abs), shares].map((all) => all.reduce((a, b) => Math.max(a, b)) || 1);
  const radius = Math.min(4, 90 / Math.sqrt(shares.length));
  const cell = (value, index) => {
    const [i, j] = [Math.floor(index / (up.length - 1)), index % (up.length - 1)];
    const [left, right, top, bottom] = [x(across[i]), x(across[i + 1]), y(up[j + 1]), y(up[j])];
    const place = { x: left, y: top, width: right - left, height: bottom - top };
    const dot = { cx: (left + right) / 2, cy: (top + bottom) / 2, r: radius * Math.sqrt(shares[index] / densest) };
    return [svg(value < 0 ? "rect.against" : "rect.for", { ...place, opacity: Math.abs(value) / largest }), dot.r > 0 && svg("circle", dot)];
  };
  return [
    drawing(
      194,
      `A heat map of ${axes[0].title} and ${axes[1].title}`,
      values.map(cell),
      ticks(axes[0], across, 5).map(([place, words]) => text(x(place), 190, "middle", words)),
      ticks(axes[1], up, 12).map(([place, words]) => text(60, y(place) + 4, "end", words)),
    ),
    h(
      "p.legend",
      {},
      h("span", {}, h("i.bar.for"), `up to ${signed(values.reduce((a, b) => Math.max(a, b)))}`),
      h("span", {}, h("i.bar.against"), `down to ${signed(values.reduce((a, b) => Math.min(a, b)))}`),
      h("span", {}, `${axes[0].title} runs across, and ${axes[1].title} upwards. The dots are training rows.`),
    ),
  ];
}
