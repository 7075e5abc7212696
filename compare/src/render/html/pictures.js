// The error of the image rows, drawn over the pictures.

class Pictures {
  constructor(section, model) {
    this.model = model;
    this.select = section.querySelector("select");
    this.select.append(...model.lanes.map((lane) => new Option(lane.tap)));
    const [first, wrong] = [(lane) => lane.tap === model.firstTap, (lane) => lane.prompt?.isWrong].map((is) =>
      model.lanes.findIndex(is),
    );
    this.select.selectedIndex = [first, wrong, 0].find((index) => index >= 0);
    this.select.onchange = () => this.draw(this.theme);
    this.views = groupCrops(model.spans).map((spans) => this.view(spans));
    const figures = this.views.map((view) => view.figure);
    // With few figures there is room for the picture as it is.
    const hasRoom = figures.length < 3 && model.pictures.length === 1 && model.pictures[0] && model.spans[0].region;
    section.querySelector(".gallery").append(...(hasRoom ? [plainPicture(model.pictures[0])] : []), ...figures);
  }

  // Crops that don't overlap share a figure: a picture's overview has one, and its slices another.
  view(spans) {
    const cells = spans[0].region ? spans.flatMap(gridCells) : looseCells(spans);
    const source = this.model.pictures[spans[0].picture];
    const canvas = element("canvas", {});
    const frame = element("div", { className: spans[0].region && source ? "frame over" : "frame" }, canvas);
    if (source)
      frame.prepend(element("img", { src: source, alt: "", onload: () => this.theme && this.draw(this.theme) }));
    canvas.onpointermove = (event) => {
      const [x, y] = [event.offsetX / canvas.clientWidth, event.offsetY / canvas.clientHeight];
      const cell = cells.find(
        ({ box: [left, top, right, bottom] }) => x >= left && x < right && y >= top && y < bottom,
      );
      showTip(event, cell && this.model.describe(cell.row, this.lane()));
    };
    canvas.onpointerleave = (event) => showTip(event, null);
    const kind = !spans[0].region
      ? "each strip is a crop's rows, which all see the whole crop"
      : isWhole(spans[0])
        ? `whole, ${spans[0].rows} × ${spans[0].columns}`
        : `${spans.length} slices`;
    const figure = element("figure", {}, frame, element("figcaption", {}, `Picture ${spans[0].picture}: ${kind}`));
    return { spans, cells, canvas, frame, figure };
  }

  lane() {
    return this.model.lanes[this.select.selectedIndex];
  }

  draw(theme) {
    this.theme = theme;
    for (const { spans, cells, canvas, frame } of this.views) {
      const [left, top, right, bottom] = cells[0].box;
      const isOver = frame.classList.contains("over");
      const width = canvas.clientWidth;
      // On its own, a grid gets square cells.
      const height = isOver
        ? frame.firstChild.clientHeight
        : clamp((width * (right - left)) / (bottom - top) || 0, 16, 2 * width);
      const context = blank(canvas, Math.round(height));
      const pixels = ([left, top, right, bottom]) => {
        const [x, y] = [Math.round(left * width), Math.round(top * height)];
        return [x, y, Math.round(right * width) - x, Math.round(bottom * height) - y];
      };
      for (const cell of cells) {
        const shade = this.model.shade(this.lane(), cell.row);
        context.globalAlpha = !isOver ? 1 : shade < SHADES ? 0.35 : 0.72;
        if (shade >= 0) fill(context, theme.palette[shade], ...pixels(cell.box));
      }
      Object.assign(context, { globalAlpha: 1, strokeStyle: theme.card, lineWidth: 2 });
      if (spans[0].region && spans.length > 1) spans.forEach((span) => context.strokeRect(...pixels(span.region)));
    }
  }
}

function plainPicture(source) {
  const frame = element("div", { className: "frame" }, element("img", { src: source, alt: "" }));
  return element("figure", {}, frame, element("figcaption", {}, "Picture 0"));
}

function isWhole(span) {
  return String(span.region) === "0,0,1,1";
}

function cropName(span) {
  return span.region && !isWhole(span) ? "slice" : `picture ${span.picture}`;
}

function groupCrops(spans) {
  const groups = new Map();
  for (const span of spans.filter((span) => span.rows * span.columns > 0)) {
    const key = `${span.picture} ${!span.region ? "loose" : isWhole(span) ? span.start : "slices"}`;
    groups.set(key, [...(groups.get(key) ?? []), span]);
  }
  return [...groups.values()];
}

function gridCells({ start, rows, columns, region: [left, top, right, bottom] }) {
  const [width, height] = [(right - left) / columns, (bottom - top) / rows];
  return range(0, rows * columns).map((index) => {
    const [x, y] = [left + (index % columns) * width, top + Math.floor(index / columns) * height];
    return { row: start + index, box: [x, y, x + width, y + height] };
  });
}

// A resampler's rows look at the whole crop, so each crop is a strip below the picture.
function looseCells(spans) {
  return spans.flatMap((span, index) => {
    const region = [0, index / spans.length, 1, (index + 1) / spans.length];
    return gridCells({ start: span.start, rows: 1, columns: span.rows * span.columns, region });
  });
}
