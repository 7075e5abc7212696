// The figures that share the axis of rows: the ruler, the heat map, agreement and positions.

const GUTTER = 96;
const LINE = 13;
const PLANE = 64;

class Tracks {
  constructor(section, model) {
    Object.assign(this, { section, model, from: 0, to: model.columns, canvases: {} });
    const hasData = {
      ruler: true,
      heat: model.lanes.length,
      agreement: model.argmax,
      positions: model.positions.some(Boolean),
    };
    for (const canvas of section.querySelectorAll("canvas")) {
      if (hasData[canvas.dataset.track]) this.canvases[canvas.dataset.track] = canvas;
      else canvas.closest("figure").remove();
    }
    this.laneHeight = clamp(Math.floor(400 / model.lanes.length), 2, 18);
    this.cursor = section.appendChild(element("div", { className: "cursor", hidden: true }));
    this.reset = section.querySelector(".reset");
    this.reset.onclick = () => this.zoom(0, model.columns);
    Object.values(this.canvases).forEach((canvas) => this.listen(canvas));
    section.querySelector(".legend")?.append(...legend(model));
  }

  x(column) {
    return Math.round(GUTTER + ((column - this.from) * (this.width - GUTTER)) / (this.to - this.from));
  }

  columnAt(x) {
    return clamp(
      this.from + Math.floor(((x - GUTTER) * (this.to - this.from)) / (this.width - GUTTER)),
      this.from,
      this.to - 1,
    );
  }

  // The visible columns, in runs that are at least a pixel wide.
  runs() {
    const runs = [];
    for (let start = this.from, end = start + 1; end <= this.to; end++) {
      const [x, right] = [this.x(start), this.x(end)];
      if (right === x && end < this.to) continue;
      runs.push({ x: Math.min(x, this.width - 1), width: Math.max(right - x, 1), columns: range(start, end) });
      start = end;
    }
    return runs;
  }

  draw(theme) {
    this.theme = theme;
    this.width = this.canvases.ruler.clientWidth;
    if (this.width <= GUTTER) return;
    const heights = { ruler: 54, heat: this.laneHeight * this.model.lanes.length, agreement: 92, positions: 3 * PLANE };
    for (const [track, canvas] of Object.entries(this.canvases)) {
      const context = blank(canvas, heights[track]);
      Object.assign(context, { font: `11px ${theme.mono}`, textBaseline: "middle", lineJoin: "round" });
      this[track](context, this.runs(), heights[track]);
      if (this.model.steps && this.model.rows > this.from)
        fill(context, theme.ink, this.x(this.model.rows), 0, 1, heights[track]);
    }
  }

  ruler(context) {
    const { model, theme } = this;
    const wanted = ((this.to - this.from) * 70) / (this.width - GUTTER);
    const step = [1, 2, 5, 10]
      .map((n) => n * 10 ** Math.max(0, Math.floor(Math.log10(wanted))))
      .find((n) => n >= wanted);
    this.label(context, "row", 8);
    for (let row = Math.ceil(this.from / step) * step; row < Math.min(this.to, model.rows); row += step) {
      if (this.x(row) + context.measureText(row).width + 4 > this.width) break;
      fill(context, theme.faint, this.x(row), 2, 1, 14);
      context.fillText(row, this.x(row) + 4, 8);
    }
    const spans = model.spans.length
      ? model.spans.map((span) => [span.start, span.start + span.rows * span.columns, cropName(span)])
      : imageRuns(model);
    if (model.steps) spans.push([model.rows, model.columns, "decode"]);
    for (const [start, end, name] of spans.filter(([start, end]) => end > this.from && start < this.to)) {
      this.band(
        context,
        Math.max(start, this.from),
        Math.min(end, this.to),
        name === "decode" ? theme.rule : theme.span,
        name,
      );
    }
    this.tokens(context);
    if (model.firstColumn !== null && model.firstColumn >= this.from && model.firstColumn < this.to)
      this.firstWrong(context);
  }

  firstWrong(context) {
    const x = this.x(this.model.firstColumn + 0.5);
    const isLate = x > this.width - 140;
    context.fillStyle = this.theme.bad;
    context.fill(new Path2D(`M${x} 39l5 9h-10z`));
    context.textAlign = isLate ? "right" : "left";
    context.fillText(`first wrong: ${this.model.place(this.model.firstColumn)}`, isLate ? x - 9 : x + 9, 45);
  }

  band(context, start, end, colour, name) {
    const width = Math.max(1, this.x(end) - this.x(start));
    fill(context, colour, this.x(start), 19, width, 17);
    context.fillStyle = this.theme.ink;
    if (!this.showsTokens() && context.measureText(name).width + 6 < width)
      context.fillText(name, this.x(start) + 4, 28);
  }

  showsTokens() {
    return this.x(this.from + 1) - this.x(this.from) >= 30;
  }

  tokens(context) {
    if (!this.showsTokens()) return;
    context.fillStyle = this.theme.ink;
    for (const column of range(this.from, this.to).filter((column) => this.model.id(column) !== undefined)) {
      const letters = Math.floor((this.x(column + 1) - this.x(column) - 4) / context.measureText("m").width);
      context.fillText(
        this.model.token(this.model.id(column)).replace(/^"|"$/g, "").slice(0, letters),
        this.x(column) + 2,
        28,
      );
    }
  }

  // A pixel shows the worst of its rows, so that one wrong row can't vanish.
  heat(context, runs, height) {
    const { model, theme, laneHeight } = this;
    const middle = (index) => clamp((index + 0.5) * laneHeight, LINE / 2, height - LINE / 2);
    const first = model.lanes.findIndex((lane) => lane.tap === model.firstTap);
    let lastLabel = -LINE;
    model.lanes.forEach((lane, index) => {
      for (const run of runs) {
        const shade = run.columns.reduce((worst, column) => Math.max(worst, model.shade(lane, column)), -1);
        if (shade >= 0)
          fill(context, theme.palette[shade], run.x, index * laneHeight, run.width, laneHeight - (laneHeight > 8));
      }
      const isFree =
        middle(index) - lastLabel >= LINE && (first < 0 || Math.abs(middle(index) - middle(first)) >= LINE);
      if (index === first || isFree)
        this.label(context, lane.tap, (lastLabel = middle(index)), index === first ? theme.bad : theme.faint);
    });
  }

  agreement(context, runs) {
    const { model, theme } = this;
    const y = (share) => 68 - 62 * share;
    for (const share of [0, 0.5, 1]) {
      fill(context, theme.rule, GUTTER, y(share), this.width, 1);
      this.label(context, `${100 * share}%`, y(share));
    }
    if (model.argmax.floor !== null) {
      context.setLineDash([4, 4]);
      this.curve(context, runs, () => y(model.argmax.floor), theme.good, 1);
      context.setLineDash([]);
    }
    const reach = Math.max(6, Math.round((this.to - this.from) / 24));
    const agreeing = [0];
    const compared = [0];
    for (const choice of range(0, model.rows).map((column) => model.choice(column))) {
      agreeing.push(agreeing.at(-1) + Number(Boolean(choice?.agrees)));
      compared.push(compared.at(-1) + Number(Boolean(choice)));
    }
    const around = (sums, column) => sums[Math.min(column + reach + 1, model.rows)] - sums[Math.max(column - reach, 0)];
    const moving = (column) => (model.choice(column) ? y(around(agreeing, column) / around(compared, column)) : null);
    this.curve(context, runs, moving, theme.accent, 2);
    this.label(context, "flips", 84);
    for (const run of runs) {
      const flips = run.columns.map((column) => model.choice(column)).filter((choice) => choice && !choice.agrees);
      const isClear = flips.some((flip) => !flip.isNearTie);
      if (flips.length)
        fill(
          context,
          isClear ? theme.bad : theme.faint,
          run.x,
          isClear ? 77 : 83,
          Math.max(run.width - 1, 1),
          isClear ? 14 : 8,
        );
    }
  }

  positions(context, runs) {
    const { model, theme } = this;
    const values = model.positions
      .flatMap((side) => side?.flatMap((plane) => plane.slice(this.from, this.to)) ?? [])
      .filter((at) => at !== null);
    const [low, high] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b), values[0] ?? 0));
    PLANES.forEach((name, plane) => {
      const [top, height] = [plane * PLANE, PLANE - 6];
      const [expected, found] = model.positions.map((side) => side?.[plane] ?? []);
      const differs = (column) =>
        [expected, found].every((side) => Number.isFinite(side[column])) && expected[column] !== found[column];
      for (const run of runs.filter((run) => run.columns.some(differs)))
        fill(context, theme.wash, run.x, top, run.width, height);
      fill(context, theme.rule, GUTTER, top + height, this.width, 1);
      this.label(context, `${name}  ${low}–${high}`, top + height / 2);
      const y = (side) => (column) =>
        Number.isFinite(side[column])
          ? top + height - 3 - ((height - 6) * (side[column] - low)) / (high - low || 1)
          : null;
      this.curve(context, runs, y(expected), theme.reference, 5);
      this.curve(context, runs, y(found), theme.ink, 1.25);
    });
  }

  // `y` gives a column's height, or null for a gap.
  curve(context, runs, y, colour, lineWidth) {
    context.beginPath();
    let isDrawing = false;
    for (const run of runs) {
      for (const height of run.columns.map(y)) {
        if (height !== null && !isDrawing) context.moveTo(run.x, height);
        if (height !== null) context.lineTo(run.x + run.width / 2, height);
        isDrawing = height !== null;
      }
    }
    Object.assign(context, { strokeStyle: colour, lineWidth }).stroke();
  }

  label(context, text, y, colour = this.theme.faint) {
    Object.assign(context, { fillStyle: colour, textAlign: "right" }).fillText(text, GUTTER - 8, y, GUTTER - 8);
    context.textAlign = "left";
  }

  listen(canvas) {
    let anchor = null;
    const selection = (event) =>
      [anchor ?? this.columnAt(event.offsetX), this.columnAt(event.offsetX)].sort((a, b) => a - b);
    canvas.onpointerdown = (event) => {
      anchor = this.columnAt(event.offsetX);
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onpointermove = (event) => {
      const [first, last] = selection(event);
      const lane = canvas === this.canvases.heat ? this.model.lanes[Math.floor(event.offsetY / this.laneHeight)] : null;
      const [left, right] = [this.x(first), this.x(last + 1)];
      const shown = Object.values(this.canvases);
      const [top, bottom] = [shown[0].offsetTop, shown.at(-1).offsetTop + shown.at(-1).offsetHeight];
      this.cursor.style.cssText = `left:${canvas.offsetLeft + left}px;width:${Math.max(right - left, 1)}px;top:${top}px;height:${bottom - top}px`;
      this.cursor.hidden = false;
      showTip(event, this.model.describe(this.columnAt(event.offsetX), lane));
    };
    canvas.onpointerup = (event) => {
      const [first, last] = selection(event);
      anchor = null;
      if (this.x(last) - this.x(first) > 4) this.zoom(first, last + 1);
    };
    canvas.onpointerleave = canvas.onpointercancel = (event) => {
      [anchor, this.cursor.hidden] = [null, true];
      showTip(event, null);
    };
  }

  zoom(from, to) {
    Object.assign(this, { from, to });
    this.reset.hidden = to - from === this.model.columns;
    this.cursor.hidden = true;
    this.draw(this.theme);
  }
}

function legend(model) {
  const ramps = [
    ["calm", "rounding", model.calm],
    ["hot", "wrong", model.hot],
  ].filter(([, , levels]) => levels);
  const parts = ramps.map(([className, name, levels]) => {
    const [low, high] = levels.map((level) => percent(model.errors[level]));
    return element(
      "span",
      {},
      element("b", {}, name),
      ` ${low}`,
      element("i", { className: `key ramp ${className}` }),
      high,
    );
  });
  const hasNotFinite = model.lanes.some((lane) => lane.cells.includes(NOT_FINITE));
  if (!parts.length && !hasNotFinite) return ["no error at all"];
  return hasNotFinite
    ? [...parts, element("span", {}, element("i", { className: "key not-finite" }), "NaN or Inf")]
    : parts;
}

// Without a manifest, only the placeholders say where the pictures are.
function imageRuns(model) {
  return [...model.kinds.matchAll(/1+/g)].map((run) => [run.index, run.index + run[0].length, "picture"]);
}

function fill(context, colour, ...rectangle) {
  context.fillStyle = colour;
  context.fillRect(...rectangle);
}

function range(start, end) {
  return Array.from({ length: end - start }, (_, index) => start + index);
}
