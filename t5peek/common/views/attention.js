// Draws each attention view on the page that is not drawn yet. Users' text is inserted only as text nodes.
(() => {
  const COLOR = [0, 114, 178];
  const LEVELS = 65535;
  const MEAN = -1; // in place of a head's index
  // A shadow root keeps these styles apart from a notebook's, and its text away from MathJax.
  const STYLE = `
    .view { font: 14px/1.4 system-ui, sans-serif; color: #1a1a1a; background: #fff; padding: 8px; }
    .row { display: flex; flex-wrap: wrap; gap: 4px 6px; align-items: center; margin-bottom: 8px; }
    label { margin-right: 12px; }
    button { font: inherit; color: inherit; background: #fff; border: 1px solid #ccc; border-radius: 3px; padding: 2px 5px; cursor: pointer; }
    button[aria-pressed="true"] { outline: 2px solid #d55e00; }
    canvas { display: block; image-rendering: pixelated; }
    .heads canvas { width: 52px; height: 52px; }
    .heads button { font-size: 11px; padding: 2px; }
    .scroll { overflow: auto; max-height: 34em; }
    .matrix { display: grid; grid-template-columns: max-content max-content; gap: 3px; font-size: 12px; width: max-content; }
    .matrix canvas { outline: 1px solid #ccc; }
    .queries div { height: var(--cell); line-height: var(--cell); text-align: right; cursor: pointer; }
    .keys { display: flex; align-items: end; }
    .keys div { width: var(--cell); line-height: var(--cell); writing-mode: vertical-rl; rotate: 180deg; }
    .queries div, .keys div, .tokens span { white-space: pre; unicode-bidi: isolate; }
    .selected { color: #b34700; }
    .tokens span { border: 1px solid #ccc; border-radius: 3px; padding: 2px 5px; }
    p { margin: 6px 0; min-height: 1.4em; }
  `;

  function createElement(tag, properties = {}, ...children) {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  }

  const mixColor = (weight) => COLOR.map((channel) => Math.round(255 + weight * (channel - 255)));

  function decodePatterns({ weights, headCount }) {
    const bytes = Uint8Array.from(atob(weights), (character) => character.charCodeAt(0));
    const values = Float32Array.from(new Uint16Array(bytes.buffer), (level) => level / LEVELS);
    const size = values.length / headCount;
    const patterns = new Map([[MEAN, new Float32Array(size)]]);
    for (let head = 0; head < headCount; head++) {
      patterns.set(head, values.subarray(head * size, (head + 1) * size));
      const mean = patterns.get(MEAN);
      patterns.get(head).forEach((weight, index) => (mean[index] += weight / headCount));
    }
    return patterns;
  }

  function drawPattern(pattern, { queries, keys }) {
    const canvas = createElement("canvas", { width: keys.length, height: queries.length });
    const image = new ImageData(keys.length, queries.length);
    pattern.forEach((weight, index) => image.data.set([...mixColor(weight), 255], 4 * index));
    canvas.getContext("2d").putImageData(image, 0, 0);
    return canvas;
  }

  function drawView(root) {
    const groups = JSON.parse(root.dataset.groups);
    const groupSelect = createElement("select", { className: "group" }, ...groups.map(({ title }, index) => new Option(title, index)));
    const layerSelect = createElement("select", { className: "layer" });
    const heads = createElement("div", { className: "row heads" });
    const matrix = createElement("div", { className: "matrix" });
    const readout = createElement("p", { className: "readout", role: "status" });
    const tokens = createElement("div", { className: "row tokens" });
    const controls = createElement("div", { className: "row" },
      createElement("label", {}, "Attention ", groupSelect), createElement("label", {}, "Layer ", layerSelect));
    const help = createElement("p", {}, "Rows are queries and columns are keys. White is 0 and dark blue is 1. Click a head; point at a cell.");
    const view = createElement("div", { className: "view" },
      controls, heads, help, createElement("div", { className: "scroll" }, matrix), readout, tokens);
    root.attachShadow({ mode: "open" }).append(createElement("style", {}, STYLE), view);

    let patterns;
    let head = MEAN;
    const getGroup = () => groups[groupSelect.value];

    function selectCell(query, key) {
      const { queries, keys } = getGroup();
      const row = patterns.get(head).subarray(query * keys.length, (query + 1) * keys.length);
      key ??= row.indexOf(Math.max(...row));
      readout.replaceChildren(`Query ${query} `, createElement("bdi", {}, `"${queries[query]}"`), `, key ${key} `,
        createElement("bdi", {}, `"${keys[key]}"`), `: ${row[key].toFixed(3)}`);
      for (const [name, selected] of [["queries", query], ["keys", key]]) {
        matrix.querySelectorAll(`.${name} div`).forEach((label, index) => label.classList.toggle("selected", index === selected));
      }
      tokens.replaceChildren(...keys.map((label, index) => {
        const token = createElement("span", { title: row[index].toFixed(3) }, label);
        token.style.background = `rgb(${mixColor(row[index])})`;
        token.style.color = row[index] > 0.75 ? "#fff" : "";
        return token;
      }));
    }

    function drawHead() {
      const { queries, keys } = getGroup();
      const cellSize = Math.max(queries.length, keys.length) > 32 ? 14 : 22;
      const canvas = drawPattern(patterns.get(head), getGroup());
      canvas.style.width = `${cellSize * keys.length}px`;
      canvas.style.height = `${cellSize * queries.length}px`;
      const locate = (offset, count) => Math.min(Math.max(Math.floor(offset / cellSize), 0), count - 1);
      canvas.onpointermove = (event) => selectCell(locate(event.offsetY, queries.length), locate(event.offsetX, keys.length));
      const queryLabels = queries.map((label, query) => createElement("div", { onpointerenter: () => selectCell(query) }, label));
      matrix.style.setProperty("--cell", `${cellSize}px`);
      matrix.replaceChildren(createElement("div"),
        createElement("div", { className: "keys" }, ...keys.map((label) => createElement("div", {}, label))),
        createElement("div", { className: "queries" }, ...queryLabels), canvas);
      [...patterns.keys()].forEach((index, position) => (heads.children[position].ariaPressed = index === head));
      selectCell(0);
    }

    function drawLayer() {
      patterns = decodePatterns(getGroup().layers[layerSelect.selectedIndex]);
      if (!patterns.has(head)) head = MEAN;
      heads.replaceChildren(...[...patterns].map(([index, pattern]) => {
        const onclick = () => { head = index; drawHead(); };
        return createElement("button", { onclick }, drawPattern(pattern, getGroup()), index === MEAN ? "Mean" : `Head ${index}`);
      }));
      drawHead();
    }

    function drawGroup() {
      const previous = layerSelect.value;
      layerSelect.replaceChildren(...getGroup().layers.map(({ layer }) => new Option(layer, layer, false, `${layer}` === previous)));
      drawLayer();
    }

    groupSelect.onchange = drawGroup;
    layerSelect.onchange = drawLayer;
    drawGroup();
  }

  function drawViews() {
    for (const root of document.querySelectorAll(".t5peek-attention")) {
      if (!root.shadowRoot) drawView(root);
    }
  }

  drawViews();
  setTimeout(drawViews); // some notebooks attach an output to the page only after running its script
})();
