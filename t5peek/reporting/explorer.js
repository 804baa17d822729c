// Interactive head maps, and the answers that each round changed. Users' text is inserted only as text nodes.
(() => {
  const data = JSON.parse(document.getElementById("explorer-data").textContent);
  const root = document.getElementById("explorer");
  // From the least to the most important, as IMPORTANCE_COLORMAP in heatmaps.py.
  const COLOR_STOPS = [[155, 217, 60], [42, 176, 127], [39, 126, 142], [64, 70, 136], [68, 1, 84]];

  function createElement(tag, properties = {}, ...children) {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  }

  function setOptions(select, items) {
    select.replaceChildren(...items.map(({ label }, index) => new Option(label, index)));
  }

  function interpolateColor(fraction) {
    const position = fraction * (COLOR_STOPS.length - 1);
    const index = Math.min(Math.floor(position), COLOR_STOPS.length - 2);
    const [start, end] = COLOR_STOPS.slice(index);
    return `rgb(${start.map((value, channel) => value + (position - index) * (end[channel] - value))})`;
  }

  const methodSelect = createElement("select", { id: "method" });
  const roundSelect = createElement("select", { id: "round" });
  const filterInput = createElement("input", { id: "filter", type: "search" });
  const maps = createElement("div", { className: "maps" });
  const tooltip = createElement("div", { className: "tooltip", role: "tooltip", hidden: true });
  const changeCount = createElement("p", { id: "count" });
  const changes = createElement("div", { className: "table changes" });
  const controls = createElement("div", { className: "controls" }, createElement("label", {}, "Method ", methodSelect));
  root.append(controls, maps, tooltip);
  const hasRounds = data.methods[0].rounds.length > 0;
  if (hasRounds) {
    controls.append(createElement("label", {}, "Round ", roundSelect));
    const search = createElement("label", {}, "Search ", filterInput);
    root.append(createElement("div", { className: "controls" }, changeCount, search), changes);
  }

  const getMethod = () => data.methods[methodSelect.value];
  const getRoundIndex = () => Number(roundSelect.value) + 1;

  function describeHead(title, layer, head, score, prunedRound) {
    const lines = [`${title}, layer ${layer}, head ${head}`, score === null ? "no score" : `score ${score.toPrecision(3)}`];
    if (prunedRound !== null) lines.push(prunedRound > 0 ? `pruned in round ${prunedRound}` : "not in this model");
    else if (hasRounds) lines.push("never pruned");
    return lines.join("\n");
  }

  function drawMaps() {
    const { scores, prunedRounds } = getMethod();
    if (!scores) return maps.replaceChildren(createElement("p", {}, "This method prunes neurons, so it has no head map."));
    const sorted = scores.filter((score) => score !== null).sort((a, b) => a - b);
    const ranks = new Map(sorted.map((score, rank) => [score, rank / Math.max(sorted.length - 1, 1)]));
    let offset = 0;
    maps.replaceChildren(...data.sublayers.map(({ title, layerCount }) => {
      const grid = createElement("div", { className: "heads" });
      grid.style.gridTemplateColumns = `repeat(${data.headCount}, 1fr)`;
      for (let layer = layerCount - 1; layer >= 0; layer--) {
        for (let head = 0; head < data.headCount; head++) {
          const index = offset + layer * data.headCount + head;
          const score = scores[index];
          const prunedRound = prunedRounds?.[index] ?? null;
          const isMasked = score === null || (prunedRound !== null && prunedRound <= getRoundIndex());
          const ariaLabel = describeHead(title, layer, head, score, prunedRound);
          const cell = createElement("div", { className: isMasked ? "head masked" : "head", ariaLabel });
          cell.style.background = interpolateColor(ranks.get(score) ?? 0);
          grid.append(cell);
        }
      }
      offset += layerCount * data.headCount;
      return createElement("figure", { className: data.headCount > 32 ? "wide" : "" }, createElement("figcaption", {}, title), grid);
    }));
  }

  function drawChanges() {
    if (!hasRounds) return;
    const { changedCount, rows } = getMethod().rounds[roundSelect.value];
    const query = filterInput.value.toLowerCase();
    const matches = rows.map(([exampleIndex, ...cells]) => [...data.questions[exampleIndex], ...cells])
      .filter((row) => row.join("\n").toLowerCase().includes(query));
    const createRow = (tag, row) => createElement("tr", {}, ...row.map((cell) => createElement(tag, {}, cell || "(empty)")));
    const header = createRow("th", ["Question", "Accepted answers", "Before", "After", "Change"]);
    changeCount.textContent = `${changedCount} answers changed in round ${getRoundIndex()}; ${matches.length} shown.`;
    changes.replaceChildren(createElement("table", {}, header, ...matches.map((row) => createRow("td", row))));
  }

  maps.addEventListener("pointermove", (event) => {
    tooltip.hidden = !event.target.classList.contains("head");
    tooltip.textContent = event.target.ariaLabel;
    tooltip.style.left = `${Math.min(event.clientX + 12, innerWidth - tooltip.offsetWidth - 20)}px`;
    tooltip.style.top = `${event.clientY + 12}px`;
  });
  maps.addEventListener("pointerleave", () => (tooltip.hidden = true));
  filterInput.addEventListener("input", drawChanges);
  roundSelect.addEventListener("change", () => { drawMaps(); drawChanges(); });
  methodSelect.addEventListener("change", () => {
    setOptions(roundSelect, getMethod().rounds);
    roundSelect.dispatchEvent(new Event("change"));
  });
  setOptions(methodSelect, data.methods);
  methodSelect.dispatchEvent(new Event("change"));
})();
