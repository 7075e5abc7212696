"use strict";
// One report's data, as data.rs writes it, and the colours and words that its figures share.

const NOT_COMPARED = 0;
const NO_ERROR = 1;
const NOT_FINITE = 255;
const SHADES = 32;
const PLANES = ["t", "h", "w"];

class Model {
  constructor(json) {
    Object.assign(this, JSON.parse(json));
    this.columns = this.rows + this.steps;
    for (const lane of this.lanes) lane.cells = Uint8Array.from(atob(lane.cells), (c) => c.charCodeAt(0));
    this.errors = Array.from({ length: 256 }, (_, level) => this.errorOf(level));
    this.calm = this.levelRange(false);
    this.hot = this.levelRange(true);
  }

  errorOf(level) {
    const [low, high] = this.scale;
    if (level === NOT_FINITE) return Infinity;
    return level <= NO_ERROR ? 0 : 10 ** (low + ((high - low) * (level - 1)) / 253);
  }

  level(lane, column) {
    return lane.cells[Math.floor(column / this.stride)];
  }

  floor(lane, column) {
    const floors = (column < this.rows ? lane.prompt : lane.decode)?.floors;
    return floors?.[this.kinds[Math.min(column, this.kinds.length - 1)] ?? 0] ?? 0;
  }

  isHot(lane, column) {
    const half = column < this.rows ? lane.prompt : lane.decode;
    return Boolean(half?.isWrong) && this.errors[this.level(lane, column)] > this.floor(lane, column);
  }

  // The levels that a ramp spans. A few outliers must not flatten the rest.
  levelRange(isHot) {
    const counts = new Uint32Array(256);
    for (const lane of this.lanes) {
      for (let column = 0; column < this.columns; column += this.stride) {
        if (this.isHot(lane, column) === isHot) counts[this.level(lane, column)]++;
      }
    }
    counts[NOT_COMPARED] = counts[NO_ERROR] = counts[NOT_FINITE] = 0;
    const total = counts.reduce((sum, count) => sum + count);
    const quantile = (share) => {
      let seen = 0;
      return counts.findIndex((count) => (seen += count) > share * total);
    };
    return total ? [quantile(0.01), quantile(0.999)] : null;
  }

  // An index into the theme's palette, which rises with how bad the cell is. -1 if it was not compared.
  shade(lane, column) {
    const level = this.level(lane, column);
    if (level === NOT_COMPARED) return -1;
    if (level === NOT_FINITE) return 2 * SHADES;
    const isHot = this.isHot(lane, column);
    const [low, high] = (isHot ? this.hot : this.calm) ?? [level, level];
    const share = clamp((level - low) / Math.max(high - low, 1), 0, 1);
    return (isHot ? SHADES : 0) + Math.round(share * (SHADES - 1));
  }

  choice(column) {
    const entry = this.argmax?.choices[column - this.argmax.start];
    if (!entry) return null;
    const [reference, margin, ours = reference, regret = null, isFar] = entry;
    const agrees = ours === reference;
    const isNearTie = regret !== null && regret <= this.argmax.nearTie;
    return { reference, margin, ours, regret, agrees, isFar, isNearTie };
  }

  token(id) {
    if (!(id in this.tokens)) return `#${id}`;
    const escape = (c) => `\\u{${c.codePointAt(0).toString(16)}}`;
    return JSON.stringify(this.tokens[id]).replace(/[\u202a-\u202e\u2066-\u2069]/g, escape);
  }

  id(column) {
    return column < this.rows ? this.ids[column] : this.decodeIds[column - this.rows];
  }

  place(column) {
    return column < this.rows ? `row ${column}` : `decode step ${column - this.rows}`;
  }

  // The lines of a column's tooltip.
  describe(column, lane) {
    const [place, id] = [this.place(column), this.id(column)];
    const lines = [id === undefined ? place : `${place}  ${this.token(id)}`];
    if (lane) lines.push(this.describeCell(lane, column));
    const choice = this.choice(column);
    if (choice) {
      const margin = choice.margin === null ? "" : `, margin ${choice.margin}`;
      const regret = choice.isFar
        ? `more than ${choice.regret}`
        : `${choice.regret}${choice.isNearTie ? " (near-tie)" : ""}`;
      const cost = choice.regret === null ? "" : `, gives up ${regret}`;
      lines.push(`next: ${this.token(choice.reference)}${margin}`);
      if (!choice.agrees) lines.push(`port: ${this.token(choice.ours)}${cost}`);
    }
    const [expected, found] = this.positions.map((side) => side?.map((plane) => plane[column] ?? "?").join(", "));
    if (expected) lines.push(`t, h, w: ${expected}${found && found !== expected ? `; port: ${found}` : ""}`);
    return lines;
  }

  describeCell(lane, column) {
    const level = this.level(lane, column);
    if (level === NOT_COMPARED) return `${lane.tap}: not compared`;
    if (level === NOT_FINITE) return `${lane.tap}: NaN or Inf`;
    const pooled = this.stride > 1 ? ` (worst of ${this.stride} rows)` : "";
    const error = level === NO_ERROR ? "no error" : `about ${percent(this.errors[level])}`;
    return `${lane.tap}: ${error}${pooled}, floor ${percent(this.floor(lane, column))}`;
  }
}

function clamp(value, low, high) {
  return Math.min(Math.max(value, low), high);
}

function percent(error) {
  if (error === 0) return "0";
  return error < 1e-4 ? error.toExponential(1) : `${Number((error * 100).toPrecision(2))}%`;
}

// The style sheet's colours, as they are now.
function readTheme() {
  const style = getComputedStyle(document.documentElement);
  const value = (name) => style.getPropertyValue(`--${name}`).trim();
  const names = [
    "ink",
    "faint",
    "rule",
    "card",
    "accent",
    "span",
    "reference",
    "good",
    "warn",
    "bad",
    "wash",
    "not-finite",
    "mono",
  ];
  const theme = Object.fromEntries(names.map((name) => [name, value(name)]));
  theme.palette = [...ramp(value("calm")), ...ramp(value("hot")), theme["not-finite"]];
  return theme;
}

function ramp(colours) {
  const stops = colours.match(/#\w{6}/g).map((hex) => [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16)));
  return Array.from({ length: SHADES }, (_, shade) => {
    const at = (shade / (SHADES - 1)) * (stops.length - 1);
    const [from, to] = [stops[Math.floor(at)], stops[Math.ceil(at)]];
    return `rgb(${from.map((channel, index) => Math.round(channel + (to[index] - channel) * (at % 1)))})`;
  });
}

// Clears a canvas, and gives a context that counts in CSS pixels.
function blank(canvas, height) {
  const scale = Math.ceil(devicePixelRatio);
  canvas.style.height = `${height}px`;
  [canvas.width, canvas.height] = [canvas.clientWidth * scale, height * scale];
  const context = canvas.getContext("2d");
  context.scale(scale, scale);
  return context;
}

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function showTip(event, lines) {
  const tip = document.getElementById("tip");
  tip.hidden = !lines;
  if (!lines) return;
  tip.replaceChildren(...lines.map((line) => element("div", {}, line)));
  const beside = (at, size, room) => `${Math.max(0, at + 14 + size < room ? at + 14 : at - 14 - size)}px`;
  tip.style.left = beside(event.clientX, tip.offsetWidth, innerWidth);
  tip.style.top = beside(event.clientY, tip.offsetHeight, innerHeight);
}
