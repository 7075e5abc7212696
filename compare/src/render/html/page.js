// Draws each report, and again when its width or the colour scheme changes.

for (const article of document.querySelectorAll("article")) {
  const model = new Model(article.querySelector("script").textContent);
  const figures = [
    [Tracks, article.querySelector(".rows"), model.columns],
    [Pictures, article.querySelector(".pictures"), model.lanes.length && model.spans.length],
  ].flatMap(([Figure, section, hasData]) =>
    section && hasData ? [new Figure(section, model)] : (section?.remove() ?? []),
  );

  let drawnWidth = 0;
  const draw = () => {
    drawnWidth = article.clientWidth;
    if (drawnWidth) figures.forEach((figure) => figure.draw(readTheme()));
  };
  draw();
  new ResizeObserver(() => article.clientWidth === drawnWidth || requestAnimationFrame(draw)).observe(article);
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
}
